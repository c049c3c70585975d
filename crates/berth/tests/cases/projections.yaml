# ConfigMaps, Secrets, the pod's own fields and its identity as files: each plain and projected.

- name: keys become files that any user can read
  given: &sources
    configmap/settings: {data: {colour: "red\n"}}
    secret/keys: {stringData: {word: "sesame\n"}}
  volumes: &plain-and-projected
    a: {configMap: {name: settings}}
    b: {secret: {secretName: keys}}
    c: {projected: {sources: [{configMap: {name: settings}}]}}
    d: {projected: {sources: [{secret: {name: keys}}]}}
  main: {run: "cat /[a-d]/*; stat -Lc %a /[a-d]/* | xargs", securityContext: {runAsUser: 1001}}
  prints: "red\nsesame\nred\nsesame\n644 644 644 644"

- name: the files are read-only links into one folder
  given: *sources
  volumes: *plain-and-projected
  main: {run: "readlink /a/colour; stat -fc %T /b /d; for each in a b c d; do touch /$each/new 2>&1 || true; done | grep -c Read-only"}
  prints: "..data/colour\ntmpfs\ntmpfs\n4"

- name: defaultMode applies
  given: *sources
  volumes:
    a: {configMap: {name: settings, defaultMode: 0o400}}
    b: {secret: {secretName: keys, defaultMode: 0o440}}
    c: {downwardAPI: {defaultMode: 0o500, items: [&name {path: name, fieldRef: {fieldPath: metadata.name}}]}}
    d: {projected: {defaultMode: 0o600, sources: [{configMap: {name: settings}}, {downwardAPI: {items: [*name]}}, {secret: {name: keys}}]}}
  main: {run: "stat -Lc '%n %a' /[a-d]/* | xargs"}
  prints: /a/colour 400 /b/word 440 /c/name 500 /d/colour 600 /d/name 600 /d/word 600

- name: items choose paths and modes
  given: *sources
  volumes:
    a: {configMap: {name: settings, items: &colour [{key: colour, path: deep/one, mode: 0o400}]}}
    b: {secret: {secretName: keys, items: &word [{key: word, path: deep/two, mode: 0o500}]}}
    c: {downwardAPI: {items: &field [{path: deep/three, mode: 0o600, fieldRef: {fieldPath: metadata.name}}]}}
    d: {projected: {sources: [{configMap: {name: settings, items: *colour}}, {secret: {name: keys, items: *word}}, {downwardAPI: {items: *field}}]}}
  main: {run: "ls /a /b | grep -c deep; stat -Lc %a /[a-d]/deep/* | xargs; cat /d/deep/one /d/deep/two /d/deep/three"}
  prints: "2\n400 500 600 400 600 500\nred\nsesame\ntest"

- name: fsGroup lets another user read a Secret of mode 0440
  given: *sources
  spec: {securityContext: {runAsUser: 1001, fsGroup: 4004}}
  volumes:
    a: {secret: {secretName: keys, defaultMode: 0o440}}
    b: {projected: {defaultMode: 0o400, sources: [{secret: {name: keys}}]}}
  main: {run: "cat /a/word /b/word; stat -Lc '%a %g' /a/word /b/word"}
  prints: "sesame\nsesame\n440 4004\n440 4004"

- name: binaryData arrives intact
  given: {configmap/blob: {binaryData: {bytes: 3q0Avu8K/w==}}}
  volumes: {a: {configMap: {name: blob}}, b: {projected: {sources: [{configMap: {name: blob}}]}}}
  main: {run: base64 /a/bytes; base64 /b/bytes}
  prints: "3q0Avu8K/w==\n3q0Avu8K/w=="

- name: edits reach a running pod but not a subPath
  given: *sources
  volumes: *plain-and-projected
  spec: {containers: [{name: fixed, serve: "", volumeMounts: [{name: a, mountPath: /colour, subPath: colour}]}]}
  main: {}
  await: {Ready.status: "True"}
  steps:
    - {patch: {data: {colour: "blue\n"}}, of: configmap/settings}
    - {patch: {data: {word: null}, stringData: {phrase: "open\n"}}, of: secret/keys}
    - {exec: "cat /[a-d]/* | xargs", output: blue open blue open}
    - {exec: cat /colour, container: fixed, output: red}

- name: optional sources come and go
  volumes:
    a: {configMap: {name: settings, optional: true}}
    b: {secret: {secretName: keys, optional: true}}
    c: {projected: {sources: [{configMap: {name: settings, optional: true}}, {secret: {name: keys, optional: true}}]}}
  main: {}
  await: {phase: Running}
  steps:
    - &empty {exec: ls /a /b /c | xargs, output: "/a: /b: /c:"}
    - create: *sources
    - {exec: "cat /[a-c]/* | xargs", output: red sesame red sesame}
    - delete: configmap/settings
    - delete: secret/keys
    - *empty

- name: a Secret of another namespace is never used
  given: {"secret/default/{{namespace}}": {stringData: {word: theirs}}}
  volumes: {a: {secret: {secretName: "{{namespace}}"}}, b: {projected: {sources: [{secret: {name: "{{namespace}}"}}]}}}
  main: {run: cat /a/word /b/word}
  steps:
    - event: {reason: FailedMount, type: Warning}
    - await: {phase: Pending}
    - create: {"secret/{{namespace}}": {stringData: {word: "ours\n"}}}
    - prints: "ours\nours"

- name: requests and limits as files
  volumes:
    a:
      downwardAPI:
        items: &resources
          - {path: "1", resourceFieldRef: {containerName: main, resource: requests.cpu, divisor: 1m}}
          - {path: "2", resourceFieldRef: {containerName: main, resource: limits.cpu, divisor: 1m}}
          - {path: "3", resourceFieldRef: {containerName: main, resource: requests.memory, divisor: 1Ki}}
          - {path: "4", resourceFieldRef: {containerName: main, resource: limits.memory, divisor: 1Ki}}
    b: &projected-resources {projected: {sources: [{downwardAPI: {items: *resources}}]}}
  main:
    run: &read grep -h . /a/* /b/* | xargs
    resources: {requests: {cpu: 15m, memory: 32Mi}, limits: {cpu: 1250m, memory: 64Mi}}
  prints: 15 1250 32768 65536 15 1250 32768 65536

- name: unset limits as files are what the node can allocate
  volumes: {a: {downwardAPI: {items: *resources}}, b: *projected-resources}
  main: {run: "for each in a b; do echo $(cat /$each/2) $(cat /$each/4)Ki; done | uniq"}
  steps:
    - {await: {}, of: "node/{{node}}", keep: {cpu: allocatable.cpu, memory: allocatable.memory}}
    - prints: "{{cpu}}000 {{memory}}"

- name: labels and annotations follow their edits
  metadata: {labels: {b: two, a: one}, annotations: {note: "a \"quoted\"\nline"}}
  volumes:
    a: {downwardAPI: {items: &metadata [{path: labels, fieldRef: {fieldPath: metadata.labels}}, {path: notes, fieldRef: {fieldPath: metadata.annotations}}]}}
    b: {projected: {sources: [{downwardAPI: {items: *metadata}}]}}
  main: {}
  await: {phase: Running}
  steps:
    - {exec: grep -hE '^(a|b|note)=' /a/*, output: "a=\"one\"\nb=\"two\"\nnote=\"a \\\"quoted\\\"\\nline\""}
    - patch: {metadata: {labels: {a: null}, annotations: {note: new}}}
    - {exec: grep -hE '^(a|b|note)=' /a/* /b/* | xargs, output: b=two note=new b=two note=new}

- name: five pods with fifty ConfigMap volumes each
  steps:
    - shell: |
        for n in $(seq 50); do
          echo "{\"apiVersion\": \"v1\", \"kind\": \"ConfigMap\", \"metadata\": {\"name\": \"c$n\"}, \"data\": {\"key\": \"$n\"}}"
          volumes="$volumes${volumes:+,}{\"name\": \"c$n\", \"configMap\": {\"name\": \"c$n\"}}"
          mounts="$mounts${mounts:+,}{\"name\": \"c$n\", \"mountPath\": \"/c/$n\"}"
        done >objects.json
        cat >>objects.json <<END
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "work"},
         "spec": {"parallelism": 5, "completions": 5, "backoffLimit": 0, "template": {"spec": {
          "restartPolicy": "Never", "volumes": [$volumes],
          "containers": [{"name": "main", "image": "localhost/busybox:test", "volumeMounts": [$mounts],
            "command": ["sh", "-c", "grep -h . /c/*/key | sort -u | wc -l | grep -x 50"]}]}}}}
        END
        kubectl create --validate=false -f objects.json
    - {await: {succeeded: 5}, of: job/work}

- name: the service account's files are at the usual path
  spec: {automountServiceAccountToken: true}
  main: {run: "cd /var/run/secrets/kubernetes.io/serviceaccount; head -n1 ca.crt; cat namespace; echo; tr . '\\n' <token | grep -c ."}
  steps:
    - prints: "-----BEGIN CERTIFICATE-----\n{{namespace}}\n3"

- name: opting out leaves those files out
  spec: {automountServiceAccountToken: false}
  main: {run: ls /var/run/secrets 2>&1 || true}
  prints: ~No such file

- name: a projected token has its audience and is bound to the pod
  given: {serviceaccount/robot: {}}
  spec: {serviceAccountName: robot, securityContext: {runAsUser: 1001}}
  volumes: {a: {projected: {sources: [{serviceAccountToken: {path: token, audience: shop, expirationSeconds: 600}}]}}}
  main: {serve: stat -Lc '%a %u' /a/token; cat /a/token; echo}
  steps:
    - logs: ~^600 1001\ney
    - shell: |
        echo "{\"apiVersion\": \"authentication.k8s.io/v1\", \"kind\": \"TokenReview\",
          \"spec\": {\"audiences\": [\"shop\"], \"token\": \"$(kubectl logs test --tail 1)\"} }" |
          kubectl create --raw /apis/authentication.k8s.io/v1/tokenreviews -f -
      output: ~"authenticated":true.*"system:serviceaccount:{{namespace}}:robot".*pod-name":\["test"\]
