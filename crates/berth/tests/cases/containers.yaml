# Init, sidecar and ephemeral containers, and the messages that containers leave.

- name: init containers run in order under Never
  volumes: &data {data: {emptyDir: {}}}
  spec:
    initContainers: &two
      - {name: first, run: sleep 0.5; echo first >>/data/order}
      - {name: second, run: echo second >>/data/order}
  main: {run: cat /data/order}
  prints: "first\nsecond"

- name: init containers run once under Always
  volumes: *data
  spec: {restartPolicy: Always, initContainers: *two}
  main: {serve: "test -e /data/ran || { touch /data/ran; exit 1; }; cat /data/order"}
  await:
    Initialized.status: "True"
    first: {ready: true, restartCount: 0, state.terminated.reason: Completed}
    main: {ready: true, restartCount: 1}
  steps:
    - logs: "first\nsecond"

- name: app containers wait for a running init container
  spec: {initContainers: [{name: first, serve: ""}, {name: second, run: "true"}]}
  main: {}
  await:
    phase: Pending
    Initialized: {status: "False", reason: ContainersNotInitialized}
    Initialized.message: "containers with incomplete status: [first second]"
    first: {ready: false, state.running: {}}
    second.state.waiting.reason: PodInitializing
    main.state.waiting.reason: PodInitializing

- name: a failing init container fails the pod under Never
  spec: {initContainers: [{name: first, run: exit 9}, {name: second, run: "true"}]}
  main: {}
  await:
    phase: Failed
    Initialized.status: "False"
    first.state.terminated.exitCode: 9
    second.state.waiting.reason: PodInitializing
    main.state.waiting.reason: PodInitializing

- name: a failing init container is retried under Always
  spec: {restartPolicy: Always, initContainers: [{name: first, run: exit 9}]}
  main: {}
  await:
    phase: Pending
    first: {restartCount: "~^[1-9]", lastState.terminated.exitCode: 9}
    main.state.waiting.reason: PodInitializing

- name: a sidecar does not keep a finished pod alive
  spec: {initContainers: [{name: side, restartPolicy: Always, command: [sleep, "3600"], image: localhost/busybox:test}], terminationGracePeriodSeconds: 1}
  main: {run: "true"}
  await: {phase: Succeeded, side.state.terminated.exitCode: 137}

- name: a sidecar's startup probe holds back what follows
  volumes: *data
  spec:
    initContainers:
      - name: side
        restartPolicy: Always
        serve: sleep 2; echo up >/data/side
        startupProbe: {exec: {command: [test, -s, /data/side]}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 100}
  main: {run: cat /data/side}
  prints: up

- name: a sidecar is restarted even under Never
  volumes: *data
  spec:
    initContainers:
      - {name: side, restartPolicy: Always, serve: "test -e /data/ran || { touch /data/ran; exit 0; }"}
  main: {}
  await: {phase: Running, Ready.status: "True", side: {restartCount: 1, started: true}, main.restartCount: 0}

- name: an unready sidecar makes the pod unready
  spec:
    initContainers:
      - {name: side, restartPolicy: Always, serve: "", readinessProbe: {tcpSocket: {port: 1}}}
  main: {}
  await: {phase: Running, main.ready: true, side.ready: false, Ready.status: "False"}

- name: sidecars stop last and in reverse order
  metadata: {finalizers: [example.com/hold]}
  volumes: *data
  spec:
    initContainers:
      - {name: first, restartPolicy: Always, serve: trap 'cat /data/order >/dev/termination-log; exit' TERM; echo up}
      - {name: second, restartPolicy: Always, serve: trap 'sleep 0.5; printf second >>/data/order; exit' TERM; echo up}
  main: {serve: trap 'sleep 1; printf main- >>/data/order; exit' TERM; echo up}
  steps:
    - logs: up
    - {logs: up, container: first}
    - {logs: up, container: second}
    - delete: pod/test
    - await: {first.state.terminated.message: main-second}
    - patch: {metadata: {finalizers: null}}

- name: ephemeral containers are added one after another
  spec: {restartPolicy: Always}
  main: {}
  await: {phase: Running}
  steps:
    - {patch: {spec: {ephemeralContainers: [{name: one, run: echo one; exit 4}]}}, subresource: ephemeralcontainers}
    - await: {one.state.terminated.exitCode: 4}
    - {patch: {spec: {ephemeralContainers: [{name: two, serve: hostname}]}}, subresource: ephemeralcontainers}
    - await: {Ready.status: "True", one: {restartCount: 0, state.terminated: {}}, two.state.running: {}}
    - {logs: one, container: one}
    - {logs: test, container: two}

- name: an ephemeral container sees its target's processes
  main: {command: [sleep, "4321"]}
  await: {phase: Running}
  steps:
    - patch: {spec: {ephemeralContainers: [{name: debug, targetContainerName: main, run: ps}]}}
      subresource: ephemeralcontainers
    - {logs: ~ 1 root +sleep 4321, container: debug}

- name: a user other than root writes a termination message at its own path
  main:
    run: printf farewell >/tmp/message
    terminationMessagePath: /tmp/message
    securityContext: {runAsUser: 1000}
  await: {phase: Succeeded, main.state.terminated.message: farewell}

- name: a failure with no message falls back to the log
  main: {run: echo the cause; exit 1, terminationMessagePolicy: FallbackToLogsOnError}
  await: {phase: Failed, main.state.terminated.message: "the cause\n"}

- name: a success does not fall back to the log
  main: {run: echo chatter, terminationMessagePolicy: FallbackToLogsOnError}
  await: {phase: Succeeded, main.state.terminated: {exitCode: 0, message: null}}

- name: a written message wins over the log
  main: {run: echo chatter; printf written >/dev/termination-log; exit 1, terminationMessagePolicy: FallbackToLogsOnError}
  await: {phase: Failed, main.state.terminated.message: written}

- name: a long message keeps its last 4096 bytes
  main: {run: "printf 'start%04093dend' 0 >/dev/termination-log"}
  await: {main.state.terminated.message: "~^0{4093}end$"}
