# Mounting one path of a volume.

- name: into each kind of projection and over a file of the image
  given:
    configmap/settings: {data: {colour: "red\n"}}
    secret/keys: {stringData: {word: "sesame\n"}}
  volumes:
    a: {configMap: {name: settings}}
    b: {secret: {secretName: keys}}
    c: {downwardAPI: {items: [{path: deep/name, fieldRef: {fieldPath: metadata.name}}]}}
    d: {projected: {sources: [{secret: {name: keys}}]}}
  main:
    run: cat /one /two /etc/group /three/name
    volumeMounts:
      - {name: a, mountPath: /one, subPath: colour}
      - {name: b, mountPath: /two, subPath: word}
      - {name: c, mountPath: /three, subPath: deep}
      - {name: d, mountPath: /etc/group, subPath: word}
  prints: "red\nsesame\nsesame\ntest"

- name: a restart sees the edited file
  given: {configmap/settings: {data: {colour: red}}}
  spec: {restartPolicy: OnFailure}
  volumes: {a: {configMap: {name: settings}}}
  main:
    run: grep . /colour; until grep -q blue /a/colour; do sleep 0.5; done; grep -q blue /colour
    volumeMounts: [{name: a, mountPath: /a}, {name: a, mountPath: /colour, subPath: colour}]
  steps:
    - logs: red
    - {patch: {data: {colour: blue}}, of: configmap/settings}
    - prints: blue

- name: an expression makes its folder with the volume's mode
  volumes: &data {data: {emptyDir: {}}}
  main:
    run: echo written >/part/file; cat /data/logs/test/file; stat -c %a /part
    env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
    volumeMounts: [{name: data, mountPath: /data}, {name: data, mountPath: /part, subPathExpr: logs/$(POD)}]
  prints: "written\n777"

- name: an absolute expansion is refused until it is corrected
  metadata: {annotations: {part: /tmp}}
  volumes: *data
  main: &annotated
    env: [{name: PART, valueFrom: {fieldRef: {fieldPath: "metadata.annotations['part']"}}}]
    volumeMounts: [{name: data, mountPath: /part, subPathExpr: $(PART)}]
  await: &refused {phase: Pending, main.state.waiting.reason: CreateContainerConfigError}
  steps:
    - patch: {metadata: {annotations: {part: inside}}}
    - await: {phase: Running}

- name: an expansion that climbs is refused
  metadata: {annotations: {part: a/../..}}
  volumes: *data
  main: *annotated
  await: *refused

- name: a link out of the volume is refused
  volumes: *data
  spec: {initContainers: [{name: plant, run: "ln -s {{scratch}} /data/link"}]}
  main: {volumeMounts: [{name: data, mountPath: /part, subPath: link}]}
  await: *refused

- name: a pod whose expression no longer expands is still removed
  metadata: {annotations: {part: inside}}
  volumes: *data
  main: *annotated
  await: {phase: Running}
  steps:
    - patch: {metadata: {annotations: {part: null}}}
    - delete: pod/test
    - gone: pod/test
