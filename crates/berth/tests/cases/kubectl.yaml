# Logs, streams and proxying, through the real kubectl. A shell step's output includes its errors.

- name: logs have both streams and outlive the container
  main: {run: echo out; echo err >&2; exit 1}
  await: {phase: Failed}
  steps:
    - {shell: kubectl logs test | sort, output: "err\nout"}

- name: logs by tail and bytes and time
  main: {run: seq 5}
  await: {phase: Succeeded}
  steps:
    - {shell: kubectl logs test --tail 2, output: "4\n5"}
    - {shell: kubectl logs test --limit-bytes 3, output: "1\n2"}
    - {shell: kubectl logs test --tail 1 --timestamps, output: '~^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z 5$'}
    - {shell: kubectl logs test --since 1h | wc -l, output: 5}
    - {shell: "kubectl logs test --since-time 2200-01-01T00:00:00Z", output: ""}

- name: a long line and an unfinished one arrive whole
  main: {run: "printf '%040000d\\nend' 0"}
  await: {phase: Succeeded}
  steps:
    - {shell: kubectl logs test | wc -lc | xargs, output: 1 40004}

- name: following logs ends with the container
  main: {run: "echo first; until test -e /tmp/go; do sleep 0.2; done; echo second"}
  steps:
    - logs: first
    - shell: kubectl logs -f test | { read line; echo $line; kubectl exec test -- touch /tmp/go >/dev/null 2>&1 || true; cat; }
      output: "first\nsecond"

- name: logs of the previous run
  spec: {restartPolicy: Always}
  volumes: {data: {emptyDir: {}}}
  main: {serve: "test -e /data/ran || { touch /data/ran; echo before; exit 1; }; echo after"}
  await: {main: {restartCount: 1, ready: true}}
  steps:
    - {shell: kubectl logs test --previous, output: before}

- name: logs that do not exist yet are an error
  spec: {initContainers: [{name: first, serve: ""}]}
  main: {}
  await: {first.state.running: {}}
  steps:
    - shell: kubectl logs test -c main
      status: 1
      output: 'Error from server (BadRequest): container "main" in pod "test" is waiting to start: PodInitializing'
    - shell: kubectl logs test -c first --previous
      status: 1
      output: 'Error from server (BadRequest): previous terminated container "first" in pod "test" not found'

- name: exec keeps the streams apart and passes the exit code
  main: {}
  await: {phase: Running}
  steps:
    - shell: kubectl exec test -- sh -c 'echo out; echo err >&2; exit 7' 2>errors || echo $?; cat errors
      output: "out\n7\nerr\ncommand terminated with exit code 7"
    - {shell: kubectl exec test -- /missing, status: 1, output: ~/missing}

- name: exec passes its input over both protocols
  main: {}
  await: {phase: Running}
  steps:
    - {shell: seq 100000 | kubectl exec -i test -- wc -l, output: 100000}
    - {shell: seq 100000 | KUBECTL_REMOTE_COMMAND_WEBSOCKETS=false kubectl exec -i test -- wc -l, output: 100000}

- name: exec has a terminal of the caller's size
  main: {}
  await: {phase: Running}
  steps:
    - shell: |
        mkfifo keys
        script -qec "stty rows 31 cols 97; kubectl exec -it test -- sh -c 'tty; until stty size 2>&1 | grep 97; do sleep 0.2; done'" /dev/null <>keys
      output: ~/dev/pts/\d+\r*\n31 97

- name: attach feeds a container until its input ends
  main: {run: read word; echo got $word; cat; exit 3, stdin: true, stdinOnce: true}
  await: {phase: Running}
  steps:
    - shell: echo hello | kubectl attach -qi test
    - await: {main.state.terminated.exitCode: 3}
    - logs: got hello

- name: attach shows what a container prints
  main: {serve: "while :; do echo tick; sleep 0.2; done &"}
  await: {phase: Running}
  steps:
    - {shell: kubectl attach -q test 2>/dev/null | head -n1, output: tick}

- name: cp copies a folder in and out
  main: {}
  await: {phase: Running}
  steps:
    - shell: |
        mkdir sent; head -c 1000000 /dev/urandom >sent/file
        kubectl cp sent test:/tmp/folder; kubectl cp test:tmp/folder back
        cmp sent/file back/file

- name: port-forward reaches the pod's loopback over both protocols
  main:
    serve: echo page >/tmp/index.html; httpd -f -p 127.0.0.1:8080 -h /tmp &
    readinessProbe: {exec: {command: [wget, -qO-, "http://127.0.0.1:8080"]}, periodSeconds: 1, timeoutSeconds: 30}
  await: {Ready.status: "True"}
  steps:
    - shell: |
        for websockets in true false; do
          KUBECTL_PORT_FORWARD_WEBSOCKETS=$websockets kubectl port-forward --address 127.0.0.1 test :8080 >$websockets &
          until address=$(grep -so '127.0.0.1:[0-9]*' $websockets); do sleep 0.2; done
          busybox wget -qO- http://$address || true
          kill $!
        done
      output: "page\npage"

- name: debug joins a running container
  main: {command: [sleep, "4321"]}
  await: {phase: Running}
  steps:
    - shell: kubectl debug test -q --profile general --image localhost/busybox:test --target main -c debug -- cat /proc/1/comm
    - {logs: sleep, container: debug}

- name: the API server proxies to a pod and to a Service
  given: {service/web: {spec: {selector: {app: web}, ports: [{port: 80, targetPort: 8080}]}}}
  metadata: {labels: {app: web}}
  main:
    serve: |
      mkdir /tmp/cgi-bin
      printf '#!/bin/sh\nprintf "Content-Type: text/plain\\r\\n\\r\\n"\necho $REQUEST_METHOD $PATH_INFO' >/tmp/cgi-bin/echo
      chmod +x /tmp/cgi-bin/echo; httpd -f -p 8080 -h /tmp &
    readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, timeoutSeconds: 30}
  await: {Ready.status: "True"}
  steps:
    - shell: |
        api=/api/v1/namespaces/{{namespace}}
        kubectl get --raw $api/pods/test:8080/proxy/cgi-bin/echo/one
        kubectl delete --raw $api/pods/test:8080/proxy/cgi-bin/echo/two
        until kubectl get --raw $api/services/web:80/proxy/cgi-bin/echo/three 2>/dev/null; do sleep 0.5; done
      output: "GET /one\nDELETE /two\nGET /three"
