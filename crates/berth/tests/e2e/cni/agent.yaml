# Installs the reference plugins by the means that Calico's, Cilium's and flannel's DaemonSets use.
apiVersion: v1
kind: ConfigMap
metadata: { name: network }
data:
  10-pods.conflist: |
    {"cniVersion": "0.4.0", "cniVersions": ["1.0.0", "1.1.0"], "name": "pods", "plugins": [
      {"type": "bridge", "isDefaultGateway": true, "hairpinMode": true,
       "capabilities": {"ipRanges": true}, "ipam": {"type": "host-local"}},
      {"type": "portmap", "capabilities": {"portMappings": true}},
      {"type": "bandwidth", "capabilities": {"bandwidth": true}},
      {"type": "tuning", "sysctl": {"net.ipv4.tcp_keepalive_time": "777"}}]}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: agent }
spec:
  selector: { matchLabels: { app: agent } }
  template:
    metadata: { labels: { app: agent } }
    spec:
      hostNetwork: true
      priorityClassName: system-node-critical
      terminationGracePeriodSeconds: 0
      tolerations: [{ operator: Exists }]
      nodeSelector: { kubernetes.io/os: linux }
      securityContext: { appArmorProfile: { type: Unconfined }, seccompProfile: { type: Unconfined } }
      initContainers:
        - name: install
          image: localhost/busybox:test
          command: [sh, -ec, "cd /reference; cp -f bridge ptp host-local portmap bandwidth tuning /hostbin/"]
          envFrom: [{ configMapRef: { name: absent, optional: true } }]
          securityContext: { capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: reference, mountPath: /reference, readOnly: true }
            - { name: bin, mountPath: /hostbin }
        - name: mount-bpffs
          image: localhost/busybox:test
          command: [mount, -t, bpf, bpf, /sys/fs/bpf]
          securityContext: { privileged: true }
          volumeMounts: [{ name: sys-fs, mountPath: /sys/fs, mountPropagation: Bidirectional }]
        - name: enter-the-host
          image: localhost/busybox:test
          command:
            - sh
            - -ec
            - |
              cp /bin/busybox /hostbin/mount
              nsenter -m/hostproc/1/ns/mnt /opt/cni/bin/mount -t tmpfs agent /run/agent
              rm /hostbin/mount
          securityContext:
            seLinuxOptions: { level: s0, type: spc_t }
            capabilities: { add: [SYS_ADMIN, SYS_CHROOT, SYS_PTRACE], drop: [ALL] }
          volumeMounts:
            - { name: proc, mountPath: /hostproc }
            - { name: bin, mountPath: /hostbin }
      containers:
        - name: agent
          image: localhost/busybox:test
          command:
            - sh
            - -ec
            - |
              nc -w 5 $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT -e /bin/true
              test -s /var/run/secrets/kubernetes.io/serviceaccount/token
              grep -q '/sys/fs/bpf bpf' /proc/mounts
              grep -q 'agent /run/agent tmpfs' /proc/mounts
              echo 1 >/host/proc/sys/net/bridge/bridge-nf-call-iptables
              ip route add blackhole 192.0.2.0/24
              cp /config/10-pods.conflist /host/etc/cni/net.d/
              exec sleep 600
          env:
            - { name: NODE, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: GOMEMLIMIT, valueFrom: { resourceFieldRef: { resource: limits.memory } } }
          ports: [{ containerPort: 4244, hostPort: 4244 }]
          lifecycle:
            postStart: { exec: { command: [/bin/true] } }
            preStop: { exec: { command: [/bin/true] } }
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            seLinuxOptions: { level: s0, type: spc_t }
            capabilities: { add: [NET_ADMIN, NET_RAW, IPC_LOCK, SYS_ADMIN, SYS_RESOURCE], drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /config }
            - { name: conf, mountPath: /host/etc/cni/net.d }
            - { name: bpf, mountPath: /sys/fs/bpf, mountPropagation: HostToContainer }
            - { name: netns, mountPath: /netns, mountPropagation: HostToContainer }
            - { name: run, mountPath: /run/agent, mountPropagation: HostToContainer }
            - { name: sysctls, mountPath: /host/proc/sys/net }
            - { name: lock, mountPath: /run/xtables.lock }
            - { name: modules, mountPath: /lib/modules, readOnly: true }
      volumes:
        - { name: config, configMap: { name: network } }
        - { name: reference, hostPath: { path: /usr/lib/cni, type: Directory } }
        - { name: bin, hostPath: { path: /opt/cni/bin } }
        - { name: conf, hostPath: { path: /etc/cni/net.d, type: DirectoryOrCreate } }
        - { name: sys-fs, hostPath: { path: /sys/fs/, type: DirectoryOrCreate } }
        - { name: bpf, hostPath: { path: /sys/fs/bpf, type: Directory } }
        - { name: proc, hostPath: { path: /proc, type: Directory } }
        - { name: sysctls, hostPath: { path: /proc/sys/net, type: Directory } }
        - { name: netns, hostPath: { path: /var/run/netns, type: DirectoryOrCreate } }
        - { name: run, hostPath: { path: /run/agent, type: DirectoryOrCreate } }
        - { name: lock, hostPath: { path: /run/xtables.lock, type: FileOrCreate } }
        - { name: modules, hostPath: { path: /lib/modules } }
