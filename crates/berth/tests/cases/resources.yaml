# Limits as the kernel has them, under either version of cgroups, and resizing in place.

- name: limits reach the container's cgroup and follow a resize
  spec: {restartPolicy: Always}
  main: {resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {cpu: 500m, memory: 64Mi}}}
  await: {phase: Running}
  steps:
    - exec: &limits |
        cd /sys/fs/cgroup
        cat cpu.max memory.max 2>/dev/null | cut -d' ' -f1 | grep . || cat cpu/cpu.cfs_quota_us memory/memory.limit_in_bytes
      output: "50000\n67108864"
    - subresource: resize
      patch: {spec: {containers: [{name: main, resources: &larger {requests: {cpu: 20m, memory: 48Mi}, limits: {cpu: 750m, memory: 128Mi}}}]}}
    - await: {main: {resources: *larger, restartCount: 0}, PodResizeInProgress: null}
    - {exec: *limits, output: "75000\n134217728"}
    - subresource: resize
      patch: {spec: {containers: [{name: main, resources: {limits: &smaller {cpu: 250m, memory: 48Mi}}}]}}
    - await: {main: {resources.limits: *smaller, restartCount: 0}}
    - {exec: *limits, output: "25000\n50331648"}

- name: a resize policy restarts only its container
  spec: {restartPolicy: Always, containers: [{name: other, serve: "", resources: &small {limits: {memory: 64Mi}}}]}
  main: {resources: *small, resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}]}
  await: {Ready.status: "True"}
  steps:
    - subresource: resize
      patch: {spec: {containers: [{name: main, resources: &more {limits: {memory: 96Mi}}}, {name: other, resources: *more}]}}
    - await: {main: {resources: *more, restartCount: 1, ready: true}, other: {resources: *more, restartCount: 0}}

- name: a memory limit below the present use is not applied
  main: {resources: {requests: {memory: 8Mi}, limits: {memory: 64Mi}}}
  spec: {restartPolicy: Always}
  await: {phase: Running}
  steps:
    - {exec: "head -c 25000000 /dev/zero >/dev/shm/held; echo held", output: held}
    - {patch: {spec: {containers: [{name: main, resources: {limits: {memory: 16Mi}}}]}}, subresource: resize}
    - await:
        PodResizeInProgress: {reason: Error, message: ~below current usage}
        main: {resources.limits.memory: 64Mi, restartCount: 0}

- name: a resize that can never fit is infeasible
  main: {resources: {requests: {cpu: 10m}}}
  await: {phase: Running}
  steps:
    - {patch: {spec: {containers: [{name: main, resources: {requests: {cpu: "9999"}}}]}}, subresource: resize}
    - await: {phase: Running, PodResizePending: {status: "True", reason: Infeasible}, main.resources.requests.cpu: 10m}
    - {patch: {spec: {containers: [{name: main, resources: {requests: {cpu: 20m}}}]}}, subresource: resize}
    - await: {PodResizePending: null, main.resources.requests.cpu: 20m}

- name: a memory limit in millibytes
  differs: berth holds the container and names the slip, where the stock node fails to make the sandbox
  main: {resources: {limits: {memory: 128m}}}
  steps:
    - {only: berth, await: {phase: Pending, main.state.waiting.message: ~128Mi}}
    - {only: stock, event: {reason: FailedCreatePodSandBox}}

- name: the summary and the resource metrics show a pod
  main: {}
  await: {phase: Running}
  steps:
    - shell: |
        until kubectl get --raw /api/v1/nodes/{{node}}/proxy/metrics/resource |
          grep '^container_memory_working_set_bytes{container="main",namespace="{{namespace}}",pod="test"} [1-9]'
        do sleep 2; done
    - shell: kubectl get --raw /api/v1/nodes/{{node}}/proxy/stats/summary | tr -d ' \n' | grep -o '"podRef":{"name":"test","namespace":"{{namespace}}"'
      output: ~podRef
