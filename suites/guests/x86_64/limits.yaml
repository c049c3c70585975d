apiVersion: v1
kind: Pod
metadata: {name: greedy}
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: localhost/busybox:test
      command: [dd, if=/dev/zero, of=/dev/null, bs=64M, count=1]
      resources: {limits: {memory: 32Mi}}
---
# Spins for ten seconds, and prints the percentage of a CPU that it got.
apiVersion: v1
kind: Pod
metadata: {name: busy}
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: localhost/busybox:test
      command:
        - sh
        - -c
        - |
          used() { awk '/^usage_usec/ { print $2 }' /sys/fs/cgroup/cpu.stat; }
          before=$(used)
          timeout 10 sh -c 'while :; do :; done' 2>/dev/null
          echo "used $((($(used) - before) / 100000))%"
      resources: {limits: {cpu: 150m}}
