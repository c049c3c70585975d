# The Node object, and which pods the node turns down. `nodeName` takes a pod past the scheduler.

- name: the node is ready and describes itself
  steps:
    - of: node/{{node}}
      await:
        metadata.labels: {kubernetes.io/os: linux, kubernetes.io/hostname: "{{node}}", kubernetes.io/arch: ~.}
        spec.taints: null
        Ready.status: "True"
        MemoryPressure.status: "False"
        DiskPressure.status: "False"
        PIDPressure.status: "False"
        addresses.InternalIP.address: ~^\d
        allocatable: {cpu: ~^\d, memory: ~^\d, pods: ~^\d, ephemeral-storage: ~^\d}
        nodeInfo: {kubeletVersion: ~^v1\.34\., operatingSystem: linux, kernelVersion: ~^\d}

- name: an oversized pod stays unscheduled
  main: {resources: {requests: {cpu: "9999", memory: 999Ti}}}
  await: {PodScheduled: {reason: Unschedulable, message: "~Insufficient cpu.*Insufficient memory"}}

- name: too much CPU is turned down
  spec: &bound {nodeName: "{{node}}"}
  main: {resources: {requests: {cpu: "9999"}}}
  await: {phase: Failed, reason: OutOfcpu, message: "~^Pod was rejected: Node didn't have enough resource: cpu"}
  steps:
    - event: {reason: OutOfcpu, type: Warning}

- name: too much memory is turned down
  spec: *bound
  main: {resources: {requests: {memory: 999Ti}}}
  await: {phase: Failed, reason: OutOfmemory}

- name: a node selector that does not match is turned down
  spec: {<<: *bound, nodeSelector: {example.com/absent: present}}
  main: {}
  await: {phase: Failed, reason: NodeAffinity}

- name: a node affinity that does not match is turned down
  spec:
    <<: *bound
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/os, operator: NotIn, values: [linux]}]}]
  main: {}
  await: {phase: Failed, reason: NodeAffinity}

- name: a taken host port is turned down but another protocol is not
  spec: &on-the-host {<<: *bound, hostNetwork: true}
  main: &port {ports: [{containerPort: 18080}]}
  await: {phase: Running}
  steps:
    - create:
        pod/same: {spec: *on-the-host, main: *port}
        pod/udp: {spec: *on-the-host, main: {ports: [{containerPort: 18080, protocol: UDP}]}}
    - {await: {phase: Failed, reason: NodePorts}, of: pod/same}
    - {await: {phase: Running}, of: pod/udp}

- name: an extended resource is counted and a preempted pod gives it up
  given: {"priorityclass/{{namespace}}": {value: 1000}}
  steps:
    - {patch: {status: {capacity: {"example.com/{{namespace}}": "1"}}}, of: "node/{{node}}", subresource: status}
    - {await: {allocatable: {"example.com/{{namespace}}": "1"}}, of: "node/{{node}}"}
    - create:
        pod/test:
          metadata: {finalizers: [example.com/hold]}
          main: &widget {resources: {limits: {"example.com/{{namespace}}": "1"}}}
    - await: {phase: Running}
    - create: {pod/second: {spec: *bound, main: *widget}}
    - {await: {phase: Failed, reason: "OutOfexample.com/{{namespace}}"}, of: pod/second}
    - create: {pod/urgent: {spec: {priorityClassName: "{{namespace}}"}, main: *widget}}
    - await: {phase: ~Succeeded|Failed, DisruptionTarget.reason: PreemptionByScheduler}
    - patch: {metadata: {finalizers: null}}
    - {await: {phase: Running}, of: pod/urgent}

- name: labels and taints of others survive a status update
  alone: true
  steps:
    - of: node/{{node}}
      patch: {metadata: {labels: {example.com/kept: kept}}, spec: {taints: [{key: example.com/kept, effect: PreferNoSchedule}]}}
    # Only the node fills in what is allocatable, so this shows that it has written since.
    - {patch: {status: {capacity: {"example.com/{{namespace}}": "1"}}}, of: "node/{{node}}", subresource: status}
    - of: node/{{node}}
      await:
        allocatable: {"example.com/{{namespace}}": "1"}
        metadata.labels: {example.com/kept: kept}
        spec.taints: [{key: example.com/kept}]
    - &untaint {patch: {spec: {taints: null}}, of: "node/{{node}}"}

- name: a NoExecute taint removes a pod
  alone: true
  main: {}
  await: {phase: Running}
  steps:
    - {patch: {spec: {taints: [{key: example.com/leave, effect: NoExecute}]}}, of: "node/{{node}}"}
    - gone: pod/test
    - *untaint

- name: a hundred replicas come and go
  alone: true
  given:
    replicaset/crowd:
      spec:
        replicas: 100
        selector: {matchLabels: {app: crowd}}
        template:
          metadata: {labels: {app: crowd}}
          spec: {automountServiceAccountToken: false, containers: [{name: main, serve: ""}]}
  steps:
    - {await: {readyReplicas: 100}, of: replicaset/crowd}
    - {patch: {spec: {replicas: 0}}, of: replicaset/crowd}
    - {await: {status.replicas: 0}, of: replicaset/crowd}

- name: a RuntimeClass with overhead runs
  given: {"runtimeclass/{{namespace}}": {handler: runc, overhead: {podFixed: {cpu: 10m, memory: 1Mi}}}}
  spec: {runtimeClassName: "{{namespace}}"}
  main: {run: echo ran}
  prints: ran

- name: a RuntimeClass with an unknown handler does not run
  given: {"runtimeclass/{{namespace}}": {handler: unheard-of}}
  spec: {runtimeClassName: "{{namespace}}"}
  main: {}
  steps:
    - event: {type: Warning, message: ~unheard-of}
    - await: {phase: Pending}

- name: a RuntimeClass deleted before its pod is bound does not run
  given: {"runtimeclass/{{namespace}}": {handler: runc}}
  spec: {runtimeClassName: "{{namespace}}", schedulingGates: [{name: example.com/wait}]}
  main: {}
  steps:
    - delete: runtimeclass/{{namespace}}
    - patch: {spec: {schedulingGates: null}}
    - event: {type: Warning, message: "~(?i)RuntimeClass.*{{namespace}}"}
    - await: {phase: Pending}
