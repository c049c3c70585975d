# Probes, hooks and readiness gates. Timeouts are long wherever a busy machine must not fail a probe.

- name: restartCount rises with each liveness kill
  spec: &always {restartPolicy: Always}
  main: {livenessProbe: {exec: {command: [sh, -c, echo unwell; exit 1]}, periodSeconds: 1, failureThreshold: 1}}
  steps:
    - await: {main.restartCount: "~^[1-9]"}
    - await: {main.restartCount: "~^[2-9]"}
    - await: {main.restartCount: "~^[3-9]"}
    - event: {reason: Unhealthy, type: Warning, message: "~^Liveness probe failed: unwell"}
    - event: {reason: Killing, message: "Container main failed liveness probe, will be restarted"}

- name: a passing exec probe restarts nothing
  spec: *always
  main:
    env: [{name: FILE, value: /tmp/probes}]
    livenessProbe: {exec: {command: [sh, -c, echo >>$FILE]}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1}
    serve: touch $FILE; until test $(wc -l <$FILE) -ge 3; do sleep 0.5; done; echo probed
  steps:
    - logs: probed
    - await: &unharmed {main: {restartCount: 0, ready: true}}

- name: an exec probe that hangs has failed
  spec: *always
  main: {livenessProbe: {exec: {command: [sleep, "3600"]}, periodSeconds: 1, failureThreshold: 1}}
  await: &restarted {main.restartCount: "~^[1-9]"}

- name: a liveness kill under Never fails the pod
  main: {serve: trap 'exit 6' TERM; touch /tmp/up, livenessProbe: {exec: {command: [test, "!", -e, /tmp/up]}, periodSeconds: 1, timeoutSeconds: 30}}
  await: {phase: Failed, main: {restartCount: 0, state.terminated.exitCode: 6}}

- name: a probe's own grace period wins
  spec: {restartPolicy: Always, terminationGracePeriodSeconds: 3000}
  main:
    command: [sleep, "3600"]
    livenessProbe: {exec: {command: ["false"]}, periodSeconds: 1, failureThreshold: 1, terminationGracePeriodSeconds: 1}
  await: {main.lastState.terminated.exitCode: 137}

- name: HTTP liveness restarts only once the page is gone
  spec: *always
  main:
    serve: touch /tmp/well; httpd -f -vv -p 8080 -h /tmp &
    ports: [{name: web, containerPort: 8080}]
    startupProbe: &listening {tcpSocket: {port: 8080}, periodSeconds: 1, failureThreshold: 100}
    livenessProbe: {httpGet: {port: web, path: /well}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1}
  steps:
    - logs: ~(response:200.*){3}
    - await: *unharmed
    - exec: rm /tmp/well
    - await: *restarted
    - event: {reason: Unhealthy, message: "Liveness probe failed: HTTP probe failed with statuscode: 404"}

- name: an HTTP probe sends its headers and follows a redirect
  main:
    serve: |
      mkdir /tmp/cgi-bin /tmp/folder; touch /tmp/folder/index.html
      printf '#!/bin/sh\necho $HTTP_X_CHECK $HTTP_USER_AGENT $QUERY_STRING >/tmp/seen\nprintf "HTTP/1.0 302 Found\\r\\nLocation: /folder/\\r\\n\\r\\n"' >/tmp/cgi-bin/well
      chmod +x /tmp/cgi-bin/well; httpd -f -vv -p 8080 -h /tmp &
    readinessProbe:
      httpGet: {port: 8080, path: "/cgi-bin/well?deep=1", httpHeaders: [{name: X-Check, value: mine}]}
      periodSeconds: 1
      timeoutSeconds: 30
  await: {main.ready: true}
  steps:
    - {exec: cat /tmp/seen, output: mine kube-probe/1.34 deep=1}
    - logs: ~url:/folder/

- name: an HTTPS probe trusts any certificate
  main:
    image: localhost/cases:etcd
    args: [--auto-tls, --listen-client-urls=https://0.0.0.0:2379, --advertise-client-urls=https://127.0.0.1:2379]
    readinessProbe: {httpGet: {scheme: HTTPS, port: 2379, path: /version}, periodSeconds: 1, timeoutSeconds: 30}
  await: {main.ready: true}

- name: a gRPC probe passes while the server is serving
  spec: *always
  main:
    <<: &etcd
      image: localhost/cases:etcd
      args: [--listen-client-urls=http://0.0.0.0:2379, --advertise-client-urls=http://127.0.0.1:2379]
      startupProbe: {grpc: {port: 2379}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 100}
    livenessProbe: {grpc: {port: 2379}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1}
    readinessProbe: {grpc: {port: 2379}, periodSeconds: 1, timeoutSeconds: 30, successThreshold: 3}
  await: *unharmed

- name: a gRPC probe of an unknown service restarts
  spec: *always
  main:
    <<: *etcd
    livenessProbe: {grpc: {port: 2379, service: unknown}, periodSeconds: 1, failureThreshold: 1}
  await: *restarted
  steps:
    - event: {reason: Unhealthy, message: ~^Liveness probe failed}

- name: a TCP probe passes whatever HTTP says
  spec: *always
  main:
    serve: httpd -f -vv -p 8080 -h /tmp &
    startupProbe: *listening
    livenessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1}
    readinessProbe: {httpGet: {port: 8080, path: /absent}, periodSeconds: 1}
  steps:
    - logs: ~(response:404.*){4}
    - await: {main: {restartCount: 0, started: true, ready: false}}

- name: a TCP probe of a closed port restarts
  spec: *always
  main: {livenessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, failureThreshold: 2}}
  await: *restarted
  steps:
    - event: {reason: Unhealthy, message: "~(?i)^Liveness probe failed: .*connection refused"}

- name: readiness waits out its initial delay
  spec: {containers: [{name: other, serve: "", readinessProbe: {exec: {command: ["true"]}, initialDelaySeconds: 3, periodSeconds: 1}}]}
  main: {readinessProbe: {exec: {command: ["true"]}, initialDelaySeconds: 3000, periodSeconds: 1}}
  await: {other.ready: true, main: {started: true, ready: false}, Ready.status: "False"}

- name: readiness flips both ways and restarts nothing
  spec: *always
  main: {readinessProbe: {exec: {command: [test, -e, /tmp/ready]}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1}}
  steps:
    - event: {reason: Unhealthy, message: ~^Readiness probe failed}
    - await: {phase: Running, Ready.status: "False"}
    - exec: touch /tmp/ready
    - await: {Ready.status: "True"}
    - exec: rm /tmp/ready
    - await: {Ready.status: "False", main: {ready: false, restartCount: 0}}

- name: a startup probe holds back the other probes
  spec: *always
  main:
    startupProbe: {exec: {command: [sh, -c, echo >>/tmp/probes; test -e /tmp/up]}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 300}
    livenessProbe: {exec: {command: [test, -e, /tmp/up]}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1}
  steps:
    - event: {reason: Unhealthy, message: ~^Startup probe failed, count: "~^([2-9]|\\d\\d)"}
    - await: {phase: Running, main: {started: false, ready: false, restartCount: 0}}
    - exec: touch /tmp/up
    - await: {main: {started: true, ready: true, restartCount: 0}}

- name: a startup probe that never passes restarts
  spec: *always
  main: {startupProbe: {exec: {command: ["false"]}, periodSeconds: 1, failureThreshold: 2}}
  await: *restarted
  steps:
    - event: {reason: Killing, message: "Container main failed startup probe, will be restarted"}

- name: a readiness gate decides with the containers
  spec: {readinessGates: [{conditionType: example.com/open}]}
  main: {}
  await: {ContainersReady.status: "True", Ready: {status: "False", reason: ReadinessGatesNotReady}}
  steps:
    - {patch: {status: {conditions: [{type: example.com/open, status: "True"}]}}, subresource: status}
    - await: {Ready.status: "True"}
    - {patch: {status: {conditions: [{type: example.com/open, status: "False"}]}}, subresource: status}
    - await: {Ready.status: "False"}

- name: postStart ends before the next container starts
  volumes: {data: {emptyDir: {}}}
  spec: {containers: [{name: next, run: cat /data/hook}]}
  main: {lifecycle: {postStart: {exec: {command: [sh, -c, sleep 1; echo hooked >/data/hook]}}}}
  await: {next.state.terminated.exitCode: 0}
  steps:
    - {logs: hooked, container: next}

- name: a failing postStart kills the container
  spec: {terminationGracePeriodSeconds: 1}
  main: {command: [sleep, "3600"], lifecycle: {postStart: {exec: {command: ["false"]}}}}
  await: {phase: Failed}
  steps:
    - event: {reason: FailedPostStartHook, type: Warning}

- name: HTTP hooks reach another pod
  given: &witness
    pod/witness:
      main: {serve: "touch /tmp/started /tmp/stopping; httpd -f -vv -p 8080 -h /tmp &", startupProbe: *listening}
  steps:
    - &witnessing {await: {Ready.status: "True"}, of: pod/witness, keep: {witness: podIP}}
    - create:
        pod/test:
          main:
            lifecycle:
              postStart: {httpGet: {host: "{{witness}}", port: 8080, path: /started}}
              preStop: {httpGet: {host: "{{witness}}", port: 8080, path: /stopping}}
    - await: {Ready.status: "True"}
    - delete: pod/test
    - {logs: ~url:/started.*url:/stopping, of: pod/witness}

- name: preStop runs before SIGTERM with the network up
  given: *witness
  steps:
    - *witnessing
    - create:
        pod/test:
          main:
            serve: trap 'wget -q http://{{witness}}:8080/signalled; exit' TERM; echo up
            lifecycle: {preStop: {exec: {command: [sh, -c, "sleep 1; wget -q http://{{witness}}:8080/stopping"]}}}
    - logs: up
    - delete: pod/test
    - {logs: ~url:/stopping.*url:/signalled, of: pod/witness}

- name: a preStop that hangs ends with the grace period
  spec: {terminationGracePeriodSeconds: 2}
  main: {lifecycle: {preStop: {exec: {command: [sleep, "3600"]}}}}
  await: {phase: Running}
  steps:
    - delete: pod/test
    - gone: pod/test

- name: a pod in its preStop sleep still serves and can turn unready
  spec: {terminationGracePeriodSeconds: 3000}
  main:
    lifecycle: {preStop: {sleep: {seconds: 20}}}
    readinessProbe: {exec: {command: [test, "!", -e, /tmp/drain]}, periodSeconds: 1, timeoutSeconds: 30, failureThreshold: 1}
  await: {Ready.status: "True"}
  steps:
    - delete: pod/test
    - exec: touch /tmp/drain
    - await: {Ready.status: "False", main.state.running: {}}
