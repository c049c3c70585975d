# Between them, these use all of berth that is written for a CPU: seccomp's numbers, and a pod's init.
apiVersion: v1
kind: Pod
metadata: {name: steady}
spec:
  shareProcessNamespace: true
  terminationGracePeriodSeconds: 0
  securityContext: {seccompProfile: {type: RuntimeDefault}}
  containers:
    - name: main
      image: registry.test/busybox:every-cpu
      command: [sleep, "3600"]
      resources: {limits: {cpu: 500m, memory: 32Mi}}
      securityContext: {capabilities: {add: [MKNOD]}}
---
apiVersion: v1
kind: Pod
metadata: {name: greedy}
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: registry.test/busybox:every-cpu
      command: [dd, if=/dev/zero, of=/dev/null, bs=64M, count=1]
      resources: {limits: {memory: 32Mi}}
