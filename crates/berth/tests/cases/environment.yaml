# What a container runs, and its variables, names and resolver.

- name: the image's entrypoint and cmd
  main: {image: localhost/cases:echo}
  prints: entrypoint cmd

- name: args replace cmd
  main: {image: localhost/cases:echo, args: [args]}
  prints: entrypoint args

- name: command replaces the entrypoint and drops cmd
  main: {image: localhost/cases:echo, command: [echo, command]}
  prints: command

- name: command and args replace both
  main: {image: localhost/cases:echo, command: [echo, command], args: [args]}
  prints: command args

- name: the image's user and folder and variables
  main: {image: localhost/cases:settings, run: echo $(id -u) $PWD $FROM $HOME $HOSTNAME}
  prints: 65534 /tmp image / test

- name: the pod overrides the image's folder and variables
  main: {image: localhost/cases:settings, run: echo $PWD $FROM, workingDir: /not/yet, env: [{name: FROM, value: pod}]}
  prints: /not/yet pod

- name: a variable expands only those before it
  main:
    command: [env]
    env: [{name: A, value: a}, {name: B, value: $(A) $$(A) $(C)}, {name: C, value: c}]
  prints: ~(?m)^B=a \$\(A\) \$\(C\)$

- name: variables expand in command and args
  main: {command: [echo, $(A)], args: [$(A)$(A), $$(A), $(UNSET)], env: [{name: A, value: a}]}
  prints: a aa $(A) $(UNSET)

- name: single keys of a ConfigMap and a Secret
  given: &sources
    configmap/settings: {data: {COLOUR: red, SIZE: small}}
    secret/keys: {stringData: {WORD: sesame}}
  main:
    run: echo $A $B ${C-unset}
    env:
      - {name: A, valueFrom: {configMapKeyRef: {name: settings, key: COLOUR}}}
      - {name: B, valueFrom: {secretKeyRef: {name: keys, key: WORD}}}
      - {name: C, valueFrom: {secretKeyRef: {name: keys, key: ABSENT, optional: true}}}
  prints: red sesame unset

- name: envFrom imports everything and env wins
  given: *sources
  main:
    run: echo $COLOUR $SIZE $WORD
    envFrom: [{configMapRef: {name: settings}}, {secretRef: {name: keys}}, {secretRef: {name: absent, optional: true}}]
    env: [{name: SIZE, value: large}]
  prints: red large sesame

- name: a prefix may be any printable text
  given: *sources
  main: {command: [env], envFrom: [{prefix: "1 a.b-!", secretRef: {name: keys}}]}
  prints: ~(?m)^1 a\.b-!WORD=sesame$

- name: a missing ConfigMap holds the container until it exists
  main: {run: echo $COLOUR, envFrom: [{configMapRef: {name: settings}}]}
  await: {phase: Pending, main.state.waiting: {reason: CreateContainerConfigError, message: ~settings}}
  steps:
    - create: *sources
    - prints: red

- name: the pod's own fields
  metadata: {labels: {app: shop}, annotations: {note: kept}}
  main:
    run: echo $NAME $NAMESPACE $UID $IP $IPS $HOST $HOSTS $NODE $ACCOUNT $LABEL $NOTE
    env:
      - {name: NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
      - {name: UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
      - {name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
      - {name: IPS, valueFrom: {fieldRef: {fieldPath: status.podIPs}}}
      - {name: HOST, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
      - {name: HOSTS, valueFrom: {fieldRef: {fieldPath: status.hostIPs}}}
      - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
      - {name: ACCOUNT, valueFrom: {fieldRef: {fieldPath: spec.serviceAccountName}}}
      - {name: LABEL, valueFrom: {fieldRef: {fieldPath: "metadata.labels['app']"}}}
      - {name: NOTE, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['note']"}}}
  steps:
    - {await: {phase: Succeeded}, keep: {uid: metadata.uid, ip: podIP, host: hostIP}}
    - prints: test {{namespace}} {{uid}} {{ip}} {{ip}} {{host}} {{host}} {{node}} default shop kept

- name: requests and limits round up to their divisor
  main:
    run: echo $A $B $C $D
    resources: {requests: {cpu: 15m, memory: 32Mi}, limits: {cpu: 1250m, memory: 64Mi}}
    env:
      - {name: A, valueFrom: {resourceFieldRef: {resource: requests.cpu, divisor: 1m}}}
      - {name: B, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
      - {name: C, valueFrom: {resourceFieldRef: {resource: requests.memory}}}
      - {name: D, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}
  prints: 15 2 33554432 64

- name: unset limits read as what the node can allocate
  main:
    run: echo $CPU ${MEMORY}Ki
    env:
      - {name: CPU, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
      - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Ki}}}
  steps:
    - {await: {}, of: "node/{{node}}", keep: {cpu: allocatable.cpu, memory: allocatable.memory}}
    - prints: "{{cpu}} {{memory}}"

- name: Services appear as variables
  given: {service/my-shop: {spec: {ports: [{name: web, port: 80}]}}}
  # A node learns of a Service a moment after the API server has it, hence the restarts.
  spec: {restartPolicy: OnFailure}
  main: {run: env | sort | grep ^MY_SHOP}
  steps:
    - {await: {}, of: service/my-shop, keep: {ip: spec.clusterIP}}
    - prints: |
        MY_SHOP_PORT=tcp://{{ip}}:80
        MY_SHOP_PORT_80_TCP=tcp://{{ip}}:80
        MY_SHOP_PORT_80_TCP_ADDR={{ip}}
        MY_SHOP_PORT_80_TCP_PORT=80
        MY_SHOP_PORT_80_TCP_PROTO=tcp
        MY_SHOP_SERVICE_HOST={{ip}}
        MY_SHOP_SERVICE_PORT=80
        MY_SHOP_SERVICE_PORT_WEB=80

- name: without service links only the API's Service appears
  given: {service/shop: {spec: {ports: [{port: 80}]}}}
  spec: {enableServiceLinks: false}
  main: {run: env | grep _SERVICE_HOST}
  prints: KUBERNETES_SERVICE_HOST=10.96.0.1

- name: an indexed Job's pods know their index
  given:
    job/work:
      spec:
        completionMode: Indexed
        completions: 2
        parallelism: 2
        backoffLimit: 0
        template:
          spec: {restartPolicy: Never, containers: [{name: main, run: test $(hostname) = work-$JOB_COMPLETION_INDEX}]}
  steps:
    - {await: {Complete.status: "True", succeeded: 2}, of: job/work}

- name: the hosts file has the pod's names and aliases
  spec: {hostname: web, subdomain: shop, hostAliases: [{ip: 192.0.2.7, hostnames: [one, two]}]}
  main: {run: hostname; cat /etc/hostname /etc/hosts}
  steps:
    - {await: {phase: Succeeded}, keep: {ip: podIP}}
    - prints: >-
        ~^web\nweb\n#[^\n]*\n127.0.0.1\tlocalhost\n::1\tlocalhost.*\n{{ip}}\tweb.shop.{{namespace}}.svc.cluster.local\tweb\n.*\n192.0.2.7\tone\ttwo$

- name: the hostname can be the full name
  spec: {hostname: web, subdomain: shop, setHostnameAsFQDN: true}
  main: {run: hostname}
  prints: web.shop.{{namespace}}.svc.cluster.local

- name: a container's own hosts file is left alone
  given: {configmap/hosts: {data: {hosts: 192.0.2.7 mine}}}
  volumes: {own: {configMap: {name: hosts}}}
  main: {run: cat /etc/hosts, volumeMounts: [{name: own, mountPath: /etc/hosts, subPath: hosts}]}
  prints: 192.0.2.7 mine

- name: the host's network brings the host's hosts file
  spec: {hostNetwork: true, hostAliases: [{ip: 192.0.2.7, hostnames: [extra]}]}
  volumes: {theirs: {hostPath: {path: /etc/hosts, type: File}}}
  main:
    run: grep -vxFf /etc/hosts /theirs || echo all there; grep extra /etc/hosts
    volumeMounts: [{name: theirs, mountPath: /theirs, readOnly: true}]
  prints: "all there\n192.0.2.7\textra"

- name: dnsPolicy None uses only dnsConfig
  spec:
    dnsPolicy: None
    dnsConfig: {nameservers: [192.0.2.53], searches: [a.example, b.example], options: [{name: ndots, value: "2"}]}
  main: {run: sort /etc/resolv.conf}
  prints: "nameserver 192.0.2.53\noptions ndots:2\nsearch a.example b.example"

- name: dnsConfig adds to the host's resolver
  spec: {dnsPolicy: Default, dnsConfig: {searches: [a.example], options: [{name: edns0}]}}
  main: {run: grep -v ^nameserver /etc/resolv.conf | sort}
  prints: "options edns0\nsearch a.example"
