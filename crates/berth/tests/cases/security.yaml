# Users, privileges, seccomp, sysctls and namespaces.

- name: root by default with the usual capabilities
  main: {run: "id -u; grep -E '^(CapEff|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | xargs"}
  prints: "0\nCapEff: 00000000a80425fb CapBnd: 00000000a80425fb NoNewPrivs: 0 Seccomp: 0"

- name: runAsUser takes its group from the image and has no capabilities
  main: {run: id -u; id -g; grep CapEff /proc/self/status, securityContext: {runAsUser: 65534}}
  prints: "65534\n65534\nCapEff:\t0000000000000000"

- name: the pod's user and groups
  spec: {securityContext: {runAsUser: 1001, runAsGroup: 2002, supplementalGroups: [3003], fsGroup: 4004}}
  main: {run: id -u; id -g; id -G | xargs -n1 | sort | xargs}
  prints: "1001\n2002\n2002 3003 4004"

- name: the container's user and group win and reach exec
  spec: {securityContext: {runAsUser: 1001, runAsGroup: 2002}}
  main: {serve: echo $(id -u) $(id -g), securityContext: {runAsUser: 1005, runAsGroup: 2006}}
  steps:
    - logs: 1005 2006
    - {exec: echo $(id -u) $(id -g), output: 1005 2006}

- name: runAsNonRoot holds a root image
  main: {securityContext: {runAsNonRoot: true}}
  await: {phase: Pending, main.state.waiting: {reason: CreateContainerConfigError, message: ~runAsNonRoot}}

- name: runAsNonRoot holds an image whose user is a name
  main: {image: localhost/cases:settings, securityContext: {runAsNonRoot: true}}
  await: {phase: Pending, main.state.waiting: {reason: CreateContainerConfigError, message: ~nobody}}

- name: capabilities are dropped and added
  main:
    run: grep CapEff /proc/self/status; ip link set lo mtu 1400; chown 1 /tmp 2>&1 || true
    securityContext: {capabilities: {drop: [ALL], add: [NET_ADMIN]}}
  prints: "CapEff:\t0000000000001000\nchown: /tmp: Operation not permitted"

- name: an ordinary container may not mount or configure links
  main:
    run: mount -t tmpfs none /tmp 2>/dev/null || echo refused; ip link set lo mtu 1400 2>/dev/null || echo refused
    securityContext: {privileged: false}
  prints: "refused\nrefused"

- name: a privileged container may
  main:
    run: mount -t tmpfs none /tmp; ip link set lo mtu 1400; grep -c ' /proc/sys ' /proc/mounts || true
    securityContext: {privileged: true}
  prints: 0

- name: the kernel's files are masked or read-only
  main: {run: "awk '$2 == \"/proc/sys\" || $2 == \"/sys\" { print $2, substr($4, 1, 2) }' /proc/mounts | sort; wc -c </proc/timer_list"}
  prints: "/proc/sys ro\n/sys ro\n0"

- name: setuid works unless escalation is forbidden
  volumes: {data: {emptyDir: {}}}
  spec:
    initContainers: [{name: install, run: cp /bin/busybox /data/su; chmod 4755 /data/su}]
    containers:
      - {name: allowed, run: /data/su ghost 2>&1 || true, securityContext: {runAsUser: 1000}}
  main: {run: /data/su ghost 2>&1 || true, securityContext: {runAsUser: 1000, allowPrivilegeEscalation: false}}
  prints: ~must be suid
  steps:
    - {logs: ~unknown user ghost, container: allowed}

- name: a read-only root refuses writes but its volumes do not
  volumes: {data: {emptyDir: {}}}
  main: {run: touch /data/file /dev/shm/file; touch /file 2>&1 || true, securityContext: {readOnlyRootFilesystem: true}}
  prints: "touch: /file: Read-only file system"

- name: a writable root is the container's own
  spec: {initContainers: [{name: first, run: touch /first}]}
  main: {run: touch /second; test ! -e /first; ls /second, securityContext: {readOnlyRootFilesystem: false}}
  prints: /second

- name: the default seccomp profile covers the process and exec
  spec: {securityContext: {seccompProfile: {type: RuntimeDefault}}}
  main: {serve: "grep Seccomp: /proc/self/status; unshare -U true 2>&1 || true"}
  steps:
    - logs: ~^Seccomp:\t2\n.*Operation not permitted
    - {exec: "grep Seccomp: /proc/self/status", output: "Seccomp:\t2"}

- name: a container can opt out of the pod's seccomp profile
  spec: {securityContext: {seccompProfile: {type: RuntimeDefault}}}
  main: {run: "grep Seccomp: /proc/self/status", securityContext: {seccompProfile: {type: Unconfined}}}
  prints: "Seccomp:\t0"

- name: a seccomp profile from the node is applied
  volumes: {profiles: {hostPath: {path: "/var/lib/kubelet/seccomp/{{namespace}}", type: DirectoryOrCreate}}}
  spec:
    initContainers:
      - name: install
        run: |
          echo '{"defaultAction": "SCMP_ACT_ALLOW",
            "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]}' >/profiles/own.json
  main:
    run: mkdir /tmp/folder 2>&1 || true
    securityContext: {seccompProfile: {type: Localhost, localhostProfile: "{{namespace}}/own.json"}}
  prints: ~Operation not permitted

- name: a missing seccomp profile holds the container
  main: {securityContext: {seccompProfile: {type: Localhost, localhostProfile: absent.json}}}
  await: {phase: Pending, main.state.waiting.message: ~absent.json}

- name: safe sysctls are set in the pod
  spec:
    securityContext:
      sysctls: [{name: kernel.shm_rmid_forced, value: "1"}, {name: net/ipv4/ip_local_port_range, value: 2000 3000}]
  main: {run: cat /proc/sys/kernel/shm_rmid_forced /proc/sys/net/ipv4/ip_local_port_range}
  prints: "1\n2000\t3000"

- name: an unsafe sysctl is refused
  spec: {securityContext: {sysctls: [{name: kernel.msgmax, value: "10000"}]}}
  main: {}
  await: {phase: Failed, reason: SysctlForbidden}

- name: any user may bind a low port
  differs: berth opens low ports and ping as containerd 2 does, and this stock node has containerd 1.6
  main: {run: cat /proc/sys/net/ipv4/ip_unprivileged_port_start}
  steps:
    - {only: berth, prints: 0}
    - {only: stock, prints: 1024}

- name: containers share network and IPC but not processes
  volumes: {data: {emptyDir: {}}}
  spec:
    initContainers:
      - {name: side, restartPolicy: Always, serve: "touch /dev/shm/shared; for each in ipc net; do readlink /proc/1/ns/$each; done >/data/new; mv /data/new /data/side"}
  main:
    run: |
      until test -e /data/side; do sleep 0.2; done
      for each in ipc net; do readlink /proc/1/ns/$each; done | cmp - /data/side
      ls /dev/shm; echo $$$$
  prints: "shared\n1"

- name: a shared process namespace shows the other container
  spec: {shareProcessNamespace: true, containers: [{name: other, image: localhost/busybox:test, command: [sleep, "4321"]}]}
  main: {run: "test $$$$ != 1; until ps | grep -q 'sleep 432[1]$'; do sleep 0.2; done; kill $(ps | awk '/sleep 432[1]$/ { print $1 }')"}
  await: {main.state.terminated.exitCode: 0, other.state.terminated.exitCode: 143}

- name: the host's network gives the pod the node's address and name
  spec: {hostNetwork: true}
  main: {serve: hostname; ip -o -4 address}
  steps:
    - {await: {phase: Running}, keep: {host: hostIP}}
    - await: {podIP: "{{host}}"}
    - logs: ~^{{node}}\n.* inet {{host}}/

- name: hostPID shows the host's processes
  spec: {hostPID: true}
  main: {run: test $$$$ != 1; ps -o comm | grep -cx kube-apiserver}
  prints: 1

- name: hostIPC is one namespace for every pod that asks
  given:
    pod/first: {spec: {hostIPC: true}, main: {run: readlink -n /proc/1/ns/ipc >/dev/termination-log}}
  spec: {hostIPC: true}
  main: {run: readlink /proc/1/ns/ipc}
  steps:
    - {await: {phase: Succeeded}, of: pod/first, keep: {ipc: main.state.terminated.message}}
    - prints: "{{ipc}}"

- name: a pod's own users are not the host's
  berthOnly: user namespaces need containerd 2
  spec: {hostUsers: false}
  volumes: {data: {emptyDir: {}}}
  main: {run: touch /data/file; id -u; stat -c %u /data/file /bin/busybox; xargs </proc/self/uid_map}
  prints: ~^0\n0\n0\n0 [1-9]\d+ 65536$
