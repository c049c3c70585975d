# emptyDir, hostPath, images and PersistentVolumes. `{{scratch}}` is a folder of the case's own on the node.

- name: an emptyDir is open to root on both media
  volumes: &both {disk: {emptyDir: {}}, memory: {emptyDir: {medium: Memory}}}
  main:
    run: &modes |
      for folder in /disk /memory; do
        for mode in 644 666 777; do echo >$folder/$mode; chmod $mode $folder/$mode; done
        stat -c %a $folder/* | xargs
      done
      stat -c %a /disk; echo $(stat -c %A /memory | cut -c2-9) $(stat -fc %T /memory)
  prints: &open "644 666 777\n644 666 777\n777\nrwxrwxrw tmpfs"

- name: an emptyDir is open to other users on both media
  volumes: *both
  main: {run: *modes, securityContext: {runAsUser: 1001}}
  prints: *open

- name: containers share an emptyDir and a mount can be read-only
  volumes: &data {data: {emptyDir: {}}}
  spec: {containers: [{name: writer, run: echo shared >/data/new; mv /data/new /data/file}]}
  main:
    run: until cat /data/file 2>/dev/null; do sleep 0.2; done; touch /data/other 2>&1 || true
    volumeMounts: [{name: data, mountPath: /data, readOnly: true}]
  prints: "shared\ntouch: /data/other: Read-only file system"

- name: a size limit bounds an emptyDir in memory
  volumes: {data: {emptyDir: {medium: Memory, sizeLimit: 1Mi}}}
  main: {run: dd if=/dev/zero of=/data/file bs=1M count=2 2>&1 || true}
  prints: ~No space left on device

- name: passing the size limit of an emptyDir on disk evicts the pod
  volumes: {data: {emptyDir: {sizeLimit: 1Mi}}}
  main: {serve: trap 'exit 1' TERM; dd if=/dev/zero of=/data/file bs=1M count=3}
  await: {phase: Failed, reason: Evicted, message: ~"data"}

- name: fsGroup owns an emptyDir and what is made in it
  spec: {securityContext: {runAsUser: 1001, fsGroup: 4004}}
  volumes: *data
  main: {run: touch /data/file; stat -c '%a %g' /data; stat -c '%u %g' /data/file}
  prints: "2777 4004\n1001 4004"

- name: mounts nest whatever their order
  volumes: {outer: {emptyDir: {}}, inner: {emptyDir: {medium: Memory}}}
  main:
    run: stat -fc %T /a/b
    volumeMounts: [{name: inner, mountPath: /a/b}, {name: outer, mountPath: /a}]
  prints: tmpfs

- name: a hostPath outlives its pod and one file of it can be mounted
  given: &written
    pod/writer:
      volumes: {data: {hostPath: {path: "{{scratch}}", type: DirectoryOrCreate}}}
      main: {run: stat -c %a /data; echo kept >/data/file; mkdir /data/folder}
  steps:
    - &wrote {prints: 755, of: pod/writer}
    - delete: pod/writer
    - gone: pod/writer
    - create:
        pod/test:
          volumes:
            folder: {hostPath: {path: "{{scratch}}", type: Directory}}
            file: {hostPath: {path: "{{scratch}}/file", type: File}}
            new: {hostPath: {path: "{{scratch}}/new", type: FileOrCreate}}
            device: {hostPath: {path: /dev/null, type: CharDevice}}
            untyped: {hostPath: {path: "{{scratch}}/file"}}
          main: {run: cat /folder/file /file /untyped; stat -c '%a %F' /new /device}
    - prints: "kept\nkept\nkept\n644 regular empty file\n666 character special file"

- name: a hostPath of the wrong type holds the pod
  differs: berth names the fault as the waiting reason, where the stock node stays at ContainerCreating
  volumes: {data: {hostPath: {path: /dev/null, type: Socket}}}
  main: {}
  steps:
    - event: {reason: FailedMount, type: Warning, message: ~/dev/null.*socket}
    - {only: berth, await: {phase: Pending, main.state.waiting.reason: VolumeSetupFailed}}
    - {only: stock, await: {phase: Pending, main.state.waiting.reason: ContainerCreating}}

- name: a missing hostPath holds the pod until it exists
  volumes: {data: {hostPath: {path: "{{scratch}}/folder", type: Directory}}}
  main: {run: echo started}
  steps:
    - event: {reason: FailedMount, message: "~{{scratch}}/folder"}
    - create: *written
    - prints: started

- name: fsGroup leaves a hostPath alone
  spec: {securityContext: {fsGroup: 4004}}
  volumes: {data: {hostPath: {path: "{{scratch}}", type: DirectoryOrCreate}}}
  main: {run: stat -c '%a %g' /data}
  prints: 755 0

- name: a mount propagates only to those who ask
  volumes: {data: {hostPath: {path: "{{scratch}}", type: DirectoryOrCreate}}}
  spec:
    containers:
      - {name: private, serve: ""}
      - name: mounter
        serve: |
          mkdir /data/inner; mount -t tmpfs none /data/inner; touch /data/inner/seen
          trap 'umount /data/inner; exit' TERM
        securityContext: {privileged: true}
        volumeMounts: [{name: data, mountPath: /data, mountPropagation: Bidirectional}]
  main: {volumeMounts: [{name: data, mountPath: /data, mountPropagation: HostToContainer}]}
  await: {Ready.status: "True"}
  steps:
    - {exec: ls /data/inner, output: seen}
    - {exec: ls /data/inner, container: private, output: ""}

- name: an image mounts read-only as a volume
  berthOnly: image volumes need containerd 2.1
  volumes: {tools: {image: {reference: localhost/cases:etcd}}}
  main: {run: ls /tools/etcd; touch /tools/file 2>&1 || true}
  prints: "/tools/etcd\ntouch: /tools/file: Read-only file system"

- name: a hostPath PersistentVolume keeps its data between pods
  given:
    pv/{{namespace}}:
      spec:
        <<: &volume {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], storageClassName: "{{namespace}}"}
        hostPath: {path: "{{scratch}}", type: DirectoryOrCreate}
  steps:
    - &claim
      create:
        pvc/data: {spec: {accessModes: [ReadWriteOnce], storageClassName: "{{namespace}}", resources: {requests: {storage: 1Mi}}}}
    - {await: {phase: Bound}, of: pvc/data}
    - create: {pod/first: {volumes: {data: {persistentVolumeClaim: {claimName: data}}}, main: {run: echo kept >/data/file}}}
    - {prints: "", of: pod/first}
    - delete: pod/first
    - gone: pod/first
    - create:
        pod/test:
          volumes: {data: {persistentVolumeClaim: {claimName: data, readOnly: true}}}
          main: {run: cat /data/file; touch /data/other 2>&1 || true}
    - prints: "kept\ntouch: /data/other: Read-only file system"

- name: a local PersistentVolume is given to the fsGroup
  given: *written
  steps:
    - *wrote
    - create:
        pv/{{namespace}}:
          spec:
            <<: *volume
            local: {path: "{{scratch}}"}
            nodeAffinity:
              required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: ["{{node}}"]}]}]}
    - *claim
    - {await: {phase: Bound}, of: pvc/data}
    - create:
        pod/test:
          spec: {securityContext: {runAsUser: 1001, fsGroup: 4004}}
          volumes: {data: {persistentVolumeClaim: {claimName: data}}}
          main: {run: echo more >>/data/file; cat /data/file; stat -c '%a %g' /data /data/file}
    - prints: "kept\nmore\n2775 4004\n664 4004"

- name: a CSI volume holds the pod and is named
  differs: berth has no CSI, and says so, where the stock node waits for the driver
  volumes: {data: {csi: {driver: absent.example.com}}}
  main: {}
  steps:
    - {only: berth, await: {phase: Pending, main.state.waiting: {reason: UnsupportedPodField, message: '~spec.volumes\[0\].csi'}}}
    - {only: stock, event: {reason: FailedMount}}

- name: a claim with no class gets a volume
  berthOnly: the stock cluster has no default StorageClass
  given: {pvc/data: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}}
  volumes: {data: {persistentVolumeClaim: {claimName: data}}}
  main: {run: echo written | tee /data/file, securityContext: {runAsUser: 1001}}
  prints: written
