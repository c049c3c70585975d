- name: the kubernetes Service is open from a pod's first instruction
  main: {run: 'nc -w 60 $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT -e true && echo open'}
  prints: open

- name: backends follow pods, and none means a refusal
  given:
    service/web: {spec: {selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}}
    pod/a: &web
      metadata: {labels: {app: web}}
      main:
        serve: &serve |
          mkdir /tmp/8080 /tmp/9090
          hostname >/tmp/8080/index.html
          echo `hostname`-admin >/tmp/9090/index.html
          httpd -p 8080 -h /tmp/8080
          httpd -p 9090 -h /tmp/9090
        ports: [{name: http, containerPort: 8080}]
  main: {}
  await: {phase: Running}
  steps:
    - &address {await: {}, of: service/web, keep: {ip: spec.clusterIP}}
    - {exec: &answers 'for i in `seq 20`; do timeout 5 wget -qO- {{ip}}; done | sort -u | xargs', output: a}
    - create: {pod/b: *web}
    - {exec: *answers, output: a b}
    - delete: pod/a
    - {exec: *answers, output: b}
    - delete: pod/b
    - {exec: *answers, output: ~Connection refused}

- name: each port has backends of its own
  given:
    service/web:
      spec:
        selector: {app: web}
        ports: [{name: http, port: 80, targetPort: http}, {name: admin, port: 81, targetPort: admin}]
    pod/a: *web
    pod/b: {metadata: {labels: {app: web}}, main: {serve: *serve, ports: [{name: admin, containerPort: 9090}]}}
  main: {}
  await: {phase: Running}
  steps:
    - *address
    - exec: 'for i in `seq 10`; do timeout 5 wget -qO- {{ip}}:80 {{ip}}:81; done | sort -u | xargs'
      output: a b-admin

- name: a pod reaches itself through its Service
  given:
    service/web: {spec: {selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}}
  metadata: {labels: {app: web}}
  main: {serve: *serve}
  await: {phase: Running}
  steps:
    - *address
    - {exec: *answers, output: test}

- name: a node port and an external IP answer pods and the node
  given:
    service/web:
      spec: {type: NodePort, externalIPs: [192.0.2.77], selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}
    pod/a: *web
  spec: {hostNetwork: true}
  main: {}
  steps:
    - {await: {phase: Running}, keep: {host: hostIP}}
    - {await: {}, of: service/web, keep: {ip: spec.clusterIP, port: spec.ports.0.nodePort}}
    - {exec: 'timeout 5 wget -qO- {{ip}} {{host}}:{{port}} 192.0.2.77 | xargs', output: a a a}
    - create: {pod/client: {main: {run: 'wget -qO- {{host}}:{{port}} 192.0.2.77 | xargs'}}}
    - {prints: a a, of: pod/client}

- name: affinity is switched on and off live
  given:
    service/web: {spec: {type: NodePort, selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}}
    pod/a: *web
    pod/b: *web
  main: {}
  steps:
    - {await: {phase: Running}, keep: {host: hostIP}}
    - {await: {}, of: service/web, keep: {ip: spec.clusterIP, port: spec.ports.0.nodePort}}
    - {exec: *answers, output: a b}
    - {patch: {spec: {sessionAffinity: ClientIP}}, of: service/web}
    - exec: 'for i in `seq 15`; do timeout 5 wget -qO- {{ip}} {{host}}:{{port}}; done | sort -u | xargs'
      output: ~^[ab]$
    - {patch: {spec: {sessionAffinity: None}}, of: service/web}
    - {exec: *answers, output: a b}

- name: the type changes to ExternalName and back
  given:
    service/web: {spec: {type: NodePort, selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}}
    pod/a: *web
  main: {}
  steps:
    - {await: {phase: Running}, keep: {host: hostIP}}
    - &port {await: {}, of: service/web, keep: {port: spec.ports.0.nodePort}}
    - {exec: &at-node 'timeout 5 wget -qO- {{host}}:{{port}} || true', output: a}
    - {patch: {spec: {type: ExternalName, externalName: example.test}}, of: service/web}
    - {exec: *at-node, output: ~Connection refused}
    - {patch: {spec: {type: NodePort, externalName: null}}, of: service/web}
    - *address
    - *port
    - {exec: *at-node, output: a}
    - {exec: *answers, output: a}

- name: hand-made slices are merged, and a terminating endpoint is the last resort
  given:
    service/web: {spec: {ports: [{name: http, port: 80}]}}
    pod/a: *web
    pod/b: *web
  main: {}
  await: {phase: Running}
  steps:
    - *address
    - {await: {phase: Running}, of: pod/a, keep: {a: podIP}}
    - {await: {phase: Running}, of: pod/b, keep: {b: podIP}}
    - create:
        endpointslice/one:
          metadata: &of-web {labels: {kubernetes.io/service-name: web}}
          addressType: IPv4
          ports: [{name: http, port: 8080}]
          endpoints: [{addresses: ["{{a}}"]}]
        endpointslice/two:
          metadata: *of-web
          addressType: IPv4
          ports: [{name: http, port: 9090}]
          endpoints: [{addresses: ["{{b}}"]}]
    - {exec: *answers, output: a b-admin}
    - of: endpointslice/one
      patch: {endpoints: [{addresses: ["{{a}}"], conditions: {ready: false, serving: true, terminating: true}}]}
    - {exec: *answers, output: b-admin}
    - delete: endpointslice/two
    - {exec: *answers, output: a}

- name: one host port serves pods that differ in address or protocol
  spec: {hostNetwork: true}
  main: {}
  steps:
    - {await: {phase: Running}, keep: {host: hostIP}}
    - create:
        pod/a: {main: {serve: *serve, ports: [{containerPort: 8080, hostPort: 18081, hostIP: 127.0.0.1}]}}
        pod/b: {main: {serve: *serve, ports: [{containerPort: 8080, hostPort: 18081, hostIP: "{{host}}"}]}}
        pod/c: {main: {serve: *serve, ports: [{containerPort: 8080, hostPort: 18081, protocol: UDP}]}}
    - {await: {phase: Running}, of: pod/c}
    - {exec: 'timeout 5 wget -qO- 127.0.0.1:18081 {{host}}:18081 | xargs', output: a b}

- name: a guestbook of three tiers finds its parts by name
  berthOnly: the stock node has no DNS server
  given:
    service/front: {spec: {selector: {tier: front}, ports: [{port: 80}]}}
    service/replica: {spec: {selector: {tier: replica}, ports: [{port: 80}]}}
    service/primary: {spec: {selector: {tier: primary}, ports: [{port: 80}]}}
    pod/front:
      metadata: {labels: {tier: front}}
      main:
        env: [{name: ANSWER, value: 'wget -qO /dev/null "primary/cgi-bin/book?$QUERY_STRING"; wget -qO- replica/cgi-bin/book'}]
        serve: &tier |
          mkdir /tmp/cgi-bin
          printf '#!/bin/sh\necho\n%s\n' "$ANSWER" >/tmp/cgi-bin/book
          chmod +x /tmp/cgi-bin/book
          httpd -h /tmp
    pod/replica:
      metadata: {labels: {tier: replica}}
      main: {env: [{name: ANSWER, value: 'wget -qO- primary/guests | sort -u | xargs'}], serve: *tier}
    pod/primary:
      metadata: {labels: {tier: primary}}
      main: {env: [{name: ANSWER, value: 'echo "$QUERY_STRING" >>/tmp/guests'}], serve: *tier}
  main: {}
  await: {phase: Running}
  steps:
    - {exec: 'timeout 10 wget -qO- front/cgi-bin/book?first', output: first}
    - {exec: 'timeout 10 wget -qO- front/cgi-bin/book?second', output: first second}
