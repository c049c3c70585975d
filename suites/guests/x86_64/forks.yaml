# Starts processes until it may not, and prints how many it had.
apiVersion: v1
kind: Pod
metadata: {name: forks}
spec:
  restartPolicy: Never
  containers:
    - name: main
      image: localhost/busybox:test
      command:
        - sh
        - -c
        - |
          exec 2>&1
          trap 'echo "stopped at $count"' EXIT
          count=0
          while [ $count -lt 400 ]; do sleep 600 & count=$((count + 1)); done
