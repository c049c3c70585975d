# The hosts file, and dnsPolicy None, are in environment.yaml.

- name: ClusterFirst names the cluster's resolver, and dnsConfig adds to it
  spec: {dnsConfig: {nameservers: [192.0.2.53], searches: [a.example], options: [{name: edns0}]}}
  main: {run: grep -v ^options /etc/resolv.conf; grep ^options /etc/resolv.conf | tr ' ' '\n' | sort}
  prints: |
    search {{namespace}}.svc.cluster.local svc.cluster.local cluster.local a.example
    nameserver 10.96.0.10
    nameserver 192.0.2.53
    edns0
    ndots:5
    options

- name: on the host's network only ClusterFirstWithHostNet names the cluster's resolver
  given:
    pod/plain:
      spec: {hostNetwork: true}
      main: {run: grep -c -e 10.96.0.10 -e cluster.local /etc/resolv.conf || true}
  spec: {hostNetwork: true, dnsPolicy: ClusterFirstWithHostNet}
  main: {run: grep ^nameserver /etc/resolv.conf}
  prints: nameserver 10.96.0.10
  steps:
    - {prints: 0, of: pod/plain}

- name: a fourth name server is left out, with an event
  spec: {dnsConfig: {nameservers: [192.0.2.1, 192.0.2.2, 192.0.2.3]}}
  main: {run: grep ^nameserver /etc/resolv.conf}
  prints: "nameserver 10.96.0.10\nnameserver 192.0.2.1\nnameserver 192.0.2.2"
  steps:
    - event: {reason: DNSConfigForming, type: Warning}

- name: a Service resolves in short and full forms, and by its address
  berthOnly: the stock node has no DNS server
  given: {service/web: {spec: {ports: [{name: http, port: 80}]}}}
  main: {}
  await: {phase: Running}
  steps:
    - {await: {}, of: service/web, keep: {ip: spec.clusterIP}}
    # nc looks names up as any program does, through the C library and the search list.
    - exec: for name in kubernetes.default kubernetes.default.svc kubernetes.default.svc.cluster.local; do nc -w 5 $name 443 -e echo; done >/dev/null
    - {exec: nslookup -type=a web || true, output: "~Name:\\s+web.{{namespace}}.svc.cluster.local\\s+Address: {{ip}}"}
    - {exec: "nslookup -type=srv _http._tcp.web.{{namespace}}.svc.cluster.local", output: "~service = 0 100 80 web.{{namespace}}.svc.cluster.local"}
    - {exec: "nslookup {{ip}}", output: "~name = web.{{namespace}}.svc.cluster.local"}
    - delete: service/web
    - {exec: "nslookup web.{{namespace}}.svc.cluster.local || true", output: ~NXDOMAIN}

- name: hostname and subdomain give a pod a name behind a headless Service, once it is ready
  berthOnly: the stock node has no DNS server
  given:
    service/db: {spec: {clusterIP: None, selector: {app: db}, ports: [{name: sql, port: 1, targetPort: 5432}]}}
    service/early: {spec: {clusterIP: None, selector: {app: db}, publishNotReadyAddresses: true}}
  metadata: {labels: {app: db}}
  spec: {hostname: first, subdomain: db}
  main: {readinessProbe: {exec: {command: [test, -e, /ready]}, periodSeconds: 1}}
  steps:
    - {await: {phase: Running}, keep: {ip: podIP}}
    - {exec: "nslookup early.{{namespace}}.svc.cluster.local", output: "~Address: {{ip}}"}
    - {exec: "nslookup db.{{namespace}}.svc.cluster.local || true", output: ~NXDOMAIN}
    - exec: touch /ready
    - {exec: "nslookup db.{{namespace}}.svc.cluster.local", output: "~Address: {{ip}}"}
    - {exec: "nslookup $(hostname -f)", output: "~Name:\\s+first.db.{{namespace}}.svc.cluster.local\\s+Address: {{ip}}"}
    - {exec: "nslookup -type=srv _sql._tcp.db.{{namespace}}.svc.cluster.local", output: "~service = 0 100 5432 first.db.{{namespace}}.svc"}
    - {exec: "nslookup {{ip}}", output: "~name = first.db.{{namespace}}.svc.cluster.local"}
    - {exec: "nslookup $(echo {{ip}} | tr . -).{{namespace}}.pod.cluster.local", output: "~Address: {{ip}}"}

- name: ExternalName is an alias that follows edits, and becomes an address with the type
  berthOnly: the stock node has no DNS server
  given: {service/away: {spec: {type: ExternalName, externalName: one.example}}}
  main: {}
  await: {phase: Running}
  steps:
    - {exec: "nslookup -type=cname away.{{namespace}}.svc.cluster.local", output: ~canonical name = one.example}
    - {patch: {spec: {externalName: kubernetes.default.svc.cluster.local}}, of: service/away}
    - {exec: "nslookup away.{{namespace}}.svc.cluster.local", output: "~canonical name = kubernetes.default.svc.cluster.local.*Address: 10.96.0.1\\b"}
    - {patch: {spec: {type: ClusterIP, externalName: null, ports: [{port: 80}]}}, of: service/away}
    - {await: {spec.type: ClusterIP}, of: service/away, keep: {ip: spec.clusterIP}}
    - {exec: "nslookup away.{{namespace}}.svc.cluster.local", output: "~Name:\\s+away.{{namespace}}.svc.cluster.local\\s+Address: {{ip}}"}
