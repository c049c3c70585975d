# A pod from its binding to its deletion: phases, restarts, deadlines and endings.

- name: a pod runs and is ready
  main: {}
  await:
    phase: Running
    qosClass: BestEffort
    startTime: ~Z$
    hostIP: ~^\d+\.\d+\.\d+\.\d+$
    podIP: ~^10\.244\.
    podIPs: [{ip: ~^10\.244\.}]
    Initialized.status: "True"
    PodReadyToStartContainers.status: "True"
    ContainersReady.status: "True"
    Ready.status: "True"
    main:
      ready: true
      started: true
      restartCount: 0
      image: ~^localhost/busybox:test$
      imageID: ~sha256:[0-9a-f]{64}$
      containerID: ~^\w+://\w+
      state.running.startedAt: ~Z$
  steps:
    - event: {reason: Pulled, message: ~already present on machine}
    - event: {reason: Created, involvedObject.fieldPath: "spec.containers{main}"}
    - event: {reason: Started, type: Normal, source.host: "{{node}}"}

- name: requests below limits are Burstable
  main: {resources: {requests: {cpu: 10m}, limits: {cpu: 500m}}}
  await: {phase: Running, qosClass: Burstable}

- name: requests equal to limits are Guaranteed
  main: {resources: {limits: {cpu: 100m, memory: 64Mi}}}
  await: {phase: Running, qosClass: Guaranteed}

- name: Never and success
  main: {run: exit 0}
  await:
    phase: Succeeded
    Ready: {status: "False", reason: PodCompleted}
    main: {ready: false, started: false, restartCount: 0}
    main.state.terminated: {exitCode: 0, reason: Completed, startedAt: ~Z$, finishedAt: ~Z$}

- name: Never and failure
  main: {run: exit 42}
  await:
    phase: Failed
    Ready: {status: "False", reason: PodFailed}
    main: {ready: false, restartCount: 0, state.terminated: {exitCode: 42, reason: Error}}

- name: Never waits for the last container
  spec: {containers: [{name: other, run: exit 3}]}
  main: {}
  await:
    phase: Running
    main.ready: true
    other.state.terminated.exitCode: 3
    Ready: {status: "False", reason: ContainersNotReady, message: "containers with unready status: [other]"}

- name: OnFailure restarts until success and an emptyDir outlives the restart
  spec: {restartPolicy: OnFailure}
  volumes: {data: {emptyDir: {}}}
  main: {run: "test -e /data/tried || { touch /data/tried; exit 7; }"}
  await:
    phase: Succeeded
    main: {restartCount: 1, state.terminated.exitCode: 0}

- name: Always restarts after success with a fresh root
  spec: {restartPolicy: Always}
  volumes: {data: {emptyDir: {}}}
  main: {serve: "test -e /data/ran || { touch /data/ran /left; exit 0; }; ls /left 2>&1 || true"}
  await:
    phase: Running
    main: {restartCount: 1, ready: true, lastState.terminated: {exitCode: 0, reason: Completed}}
  steps:
    - logs: ~No such file

- name: a crash loop backs off and can be deleted
  spec: {restartPolicy: Always}
  main: {run: exit 1}
  await:
    phase: Running
    main: {ready: false, lastState.terminated.exitCode: 1}
    main.state.waiting: {reason: CrashLoopBackOff, message: ~^back-off \d+s restarting failed container=main}
  steps:
    - event: {reason: BackOff, type: Warning, message: ~^Back-off restarting failed container main}
    - delete: pod/test
    - gone: pod/test

- name: passing the memory limit is OOMKilled
  main:
    command: [dd, if=/dev/zero, of=/dev/null, bs=200M, count=1]
    resources: {limits: {memory: 32Mi}}
  await: {phase: Failed, main.state.terminated: {exitCode: 137, reason: OOMKilled}}

- name: a missing command is a StartError
  main: {command: [/missing]}
  await: {phase: Failed, main.state.terminated: {exitCode: 128, reason: StartError, message: ~/missing}}

- name: a missing image with pull policy Never waits
  main: {image: localhost/missing:test, imagePullPolicy: Never}
  await: {phase: Pending, main.state.waiting.reason: ErrImageNeverPull}

- name: a failed pull backs off until the image is corrected
  main: {image: "localhost:1/missing:test", serve: ""}
  await: {phase: Pending, main.state.waiting.reason: ~^(ErrImagePull|ImagePullBackOff)$}
  steps:
    - await: {main.state.waiting.reason: ImagePullBackOff}
    - patch: {spec: {containers: [{name: main, image: localhost/busybox:test}]}}
    - await: {phase: Running, main.restartCount: 0}

- name: a malformed image name waits
  main: {image: Not/An/IMAGE}
  await: {phase: Pending, main.state.waiting.reason: InvalidImageName}

- name: an imported image with pull policy Always
  differs: an imported image has no registry to ask, so berth uses it
  main: {imagePullPolicy: Always}
  steps:
    - {only: berth, await: {phase: Running}}
    - {only: stock, await: {main.state.waiting.reason: ~ErrImagePull|ImagePullBackOff}}

- name: deletion sends SIGTERM and reports the exit
  metadata: {finalizers: [example.com/hold]}
  main: {serve: trap 'exit 5' TERM; echo up}
  steps:
    - logs: up
    - delete: pod/test
    - await: {phase: Failed, main.state.terminated.exitCode: 5}
    - event: {reason: Killing, message: Stopping container main}
    - &release {patch: {metadata: {finalizers: null}}}
    - gone: pod/test

- name: SIGKILL follows the grace period
  metadata: {finalizers: [example.com/hold]}
  spec: {terminationGracePeriodSeconds: 2}
  main: {command: [sleep, "3600"]}
  await: {phase: Running}
  steps:
    - delete: pod/test
    - await: {phase: Failed, main.state.terminated: {exitCode: 137, reason: Error}}
    - *release
    - gone: pod/test

- name: a second deletion shortens the grace period
  berthOnly: the stock node sits out the first grace period
  main: {serve: "trap 'echo asked' TERM; echo up; while :; do sleep 3600 & wait || true; done"}
  steps:
    - logs: up
    - {delete: pod/test, grace: 3000}
    - logs: ~asked
    - {delete: pod/test, grace: 1}
    - gone: pod/test

- name: the image chooses the stop signal
  metadata: {finalizers: [example.com/hold]}
  main: {image: localhost/cases:settings, serve: trap 'exit 10' USR1; echo up}
  steps:
    - logs: up
    - delete: pod/test
    - await: {main.state.terminated.exitCode: 10}
    - *release

- name: a name can be used again at once after a forced deletion
  main: {serve: echo first}
  steps:
    - logs: first
    - {delete: pod/test, grace: 0}
    - create: {pod/test: {main: {run: echo second}}}
    - prints: second

- name: label and annotation edits disturb nothing
  spec: {restartPolicy: Always}
  volumes: {info: {downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}}
  main: {}
  steps:
    - {await: {phase: Running}, keep: {id: main.containerID}}
    - patch: {metadata: {labels: {edited: once}, annotations: {edited: once}}}
    - {exec: cat /info/labels, output: edited="once"}
    - await: {main: {containerID: "{{id}}", restartCount: 0, ready: true}}

- name: a new image replaces only its container
  spec: {restartPolicy: Always, containers: [{name: other, serve: ""}]}
  main: {serve: 'echo "${FROM:-busybox}"'}
  steps:
    - {await: {Ready.status: "True"}, keep: {id: other.containerID, address: podIP}}
    - patch: {spec: {containers: [{name: main, image: localhost/cases:settings}]}}
    - await: {podIP: "{{address}}", main: {restartCount: 1, ready: true}, other.containerID: "{{id}}"}
    - logs: image

- name: a condition written by another client is kept
  main: {serve: "until test -e /tmp/end; do sleep 0.2; done; exit 0"}
  await: {phase: Running}
  steps:
    - {patch: {status: {conditions: [{type: Audited, status: "True"}]}}, subresource: status}
    # The container may end, and take the command with it, before that has returned.
    - shell: kubectl exec test -- touch /tmp/end || true
    - await: {phase: Succeeded, Audited.status: "True"}

- name: a deadline ends the pod
  spec: {restartPolicy: Always, activeDeadlineSeconds: 3}
  main: {}
  await: {phase: Failed, reason: DeadlineExceeded, message: ~longer than the specified deadline}

- name: a deadline can be added to a running pod
  main: {}
  await: {phase: Running}
  steps:
    - patch: {spec: {activeDeadlineSeconds: 2}}
    - await: {phase: Failed, reason: DeadlineExceeded, main.state.terminated: {}}
    - event: {reason: DeadlineExceeded}

- name: an evicted pod keeps its condition and ends
  metadata: {finalizers: [example.com/hold]}
  spec: {restartPolicy: Always}
  main: {serve: trap 'exit 1' TERM; echo up}
  steps:
    - logs: up
    - shell: |
        echo '{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "test"}}' |
          kubectl create --raw /api/v1/namespaces/{{namespace}}/pods/test/eviction -f -
    - await: {phase: Failed, DisruptionTarget: {status: "True", reason: EvictionByEvictionAPI}}
    - *release

- name: a pod that another client marks Failed is stopped
  differs: berth takes a final phase as final, where the stock node writes Running back
  spec: {restartPolicy: Always}
  main: {}
  await: {phase: Running}
  steps:
    - {patch: {status: {phase: Failed}}, subresource: status}
    - {only: berth, await: {phase: Failed, main.state.terminated: {}}}
    - {only: stock, await: {phase: Running}}

- name: pods end with their namespace
  main: {}
  await: {phase: Running}
  steps:
    - delete: namespace/{{namespace}}
    - gone: pod/test

- name: a Job's failure policy sees the exact exit code
  given:
    job/work:
      spec:
        podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [42]}}]}
        template: {spec: {restartPolicy: Never, containers: [{name: main, run: exit 42}]}}
  steps:
    - {await: {Failed.reason: PodFailurePolicy, failed: 1}, of: job/work}
