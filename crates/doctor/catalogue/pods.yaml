# A pod's own spec, its volumes, and where it is scheduled.

- code: ambiguous-short-image-name
  sees: "`short name mode is enforcing, but image name ... returns ambiguous list`"
  cause: the image's name has no registry, and CRI-O will not choose among those that are configured
  summary: the image name[[ {image}]] has no registry, and the runtime will not guess one
  fix: write the name in full, with its registry's host before {image|it}
  until: [started]
  signs:
    - text: |
        image name {image:image} returns ambiguous list
        short-name "{image:image}" did not resolve to an alias
        (short name mode is enforcing|short-name resolution enforced)

- code: non-numeric-user-with-run-as-non-root
  sees: "`image has non-numeric user (NAME), cannot verify user is non-root`"
  cause: "`runAsNonRoot` is set, and a user's name cannot prove that it is not root"
  summary: runAsNonRoot is set, but the image names its user[[ ({user})]] instead of numbering it
  fix: set `securityContext.runAsUser` to the id of {user|that user}, or write a number in the image's `USER`
  signs:
    - text: |
        image has non-numeric user \({user:image}\)
        cannot verify user is non-root

- code: memory-limit-in-millibytes
  sees: "`token: no space left on device`, on a pod whose memory limit ends in `m`"
  cause: a lower-case `m` means thousandths of a byte, and the pod's in-memory volumes are sized from its limit
  summary: a memory limit is written as {amount}m, which is in thousandths of a byte
  fix: write the limit as {amount|NUMBER}Mi
  check: kubectl get pod POD -o jsonpath='{.spec.containers[*].resources.limits.memory}'
  suspects: a node that is out of memory or disk (disk-pressure)
  signs:
    - text: |
        no space left on device
        (container init was OOM-killed|Minimum memory limit allowed|unable to set memory limit|memory limit too low)
      given: [millibytes]
    - text: |
        fractional byte value "{amount:number}m" is invalid
        the memory limit {amount:number}m is
    - text: |
        (kubernetes.io\~projected|kubernetes.io\~secret)/...: no space left on device
      suspected: true
      summary: a volume in memory has no room, as when the pod's memory limit is written with `m` for `Mi`

- code: file-capability-lost
  sees: "`listen tcp :53: bind: permission denied`, from an image that works elsewhere"
  cause: the program runs as a user and relies on a file capability, which was lost when the image was unpacked
  summary: a program may not bind the port[[ {port}]], and may have lost its file capability
  fix: remove the image from the node and pull it again, or set the pod's sysctl `net.ipv4.ip_unprivileged_port_start=0`
  check: sudo getcap /proc/PID/root/PROGRAM
  suspects: a program that never had the capability, or a pod that drops NET_BIND_SERVICE or forbids privilege escalation
  signs:
    - text: |
        :{port:number}: bind: permission denied
        bind\(\) to ...:{port:number} failed \(13: Permission denied
        (could not bind to address|cannot bind socket|failed to create listening socket) ...Permission denied
        Permission denied: ...could not bind to address
        listen EACCES: permission denied {address:ip}:{port:number}
      suspected: true

- code: mount-not-shared
  sees: "`is mounted on ... but it is not a shared mount`"
  cause: the pod asks for mount propagation, but the host's mount is private, as it is without systemd
  summary: the pod needs mount propagation, but {mount|the host's mount} is not shared
  fix: on the node, run `mount --make-rshared {mount|/}`, and do so at each boot
  details: |
    is mounted on "{mount}" but
    is on {mount}, which is not shared
  signs:
    - text: |
        but it is not a shared (mount|or slave mount)
        which is not shared ... mount --make-rshared

- code: subpath-source-replaced
  sees: '`mounting ".../volume-subpaths/..." ... no such file or directory`, when a container restarts'
  cause: an update of a ConfigMap or Secret deleted the file behind the subPath's bind mount
  summary: the file behind a subPath mount[[ of the volume {volume}]] has been replaced
  fix: delete the pod, so that it is made again; to prevent it, mount the whole volume or never edit it in place
  details: |
    /volume-subpaths/{volume}/
  signs:
    - text: |
        (mounting|mount|mount src=) .../volume-subpaths/...no such file or directory
      without: |
        (stale NFS file handle|stale file handle|error cleaning subPath)

- code: stale-network-mount
  sees: "`error cleaning subPath mounts ... stale NFS file handle`, and a pod that stays `Terminating`"
  cause: the file server restarted or dropped the export, and the cleanup trips over `stat`
  summary: the network mount[[ at {path}]] is stale, so the kubelet can neither use nor remove it
  fix: on the node, find it with `grep kubelet /proc/mounts` and run `umount -f -l` on it
  details: |
    (stat|open) {path:path}: (stale|transport)
  signs:
    - text: |
        (stale NFS file handle|stale file handle)
    - text: |
        (transport endpoint is not connected|host is down)
      with: |
        (error cleaning subPath|UnmountVolume|/var/lib/kubelet/)

- code: mount-helper-missing
  sees: "`you might need a /sbin/mount.<type> helper program`"
  cause: the node lacks the client tools for this filesystem
  summary: the node has no mount helper for {type|this kind of filesystem}
  fix: install the client on every node (for NFS, `nfs-common` or `nfs-utils`; for SMB, `cifs-utils`)
  until: [sandbox-made]
  details: |
    unknown filesystem type '{type}
    (mount|arguments:) -t {type}
  signs:
    - text: |
        you might need a /sbin/mount.
        unknown filesystem type '(nfs|cifs|glusterfs|ceph|efs|lustre|smb)
        (mount.nfs|mount.nfs4|mount.cifs|mount.glusterfs|mount.ceph)(: not found|: command not found|: no such file or directory|: executable file not found)
        NFS: mount program didn't pass remote address
      without: |
        mount.(nfs|nfs4|cifs): (mounting|access denied)

- code: csi-driver-not-registered
  sees: "`driver name NAME not found in the list of registered CSI drivers`"
  cause: the driver registers under another folder than the kubelet's, as on k0s and MicroK8s
  summary: the CSI driver[[ {driver}]] has not registered with this node's kubelet
  fix: set the driver's kubelet folder (often `kubeletDir`) to the kubelet's `--root-dir`
  check: kubectl get pods -A -o wide | grep -i csi
  suspects: a driver whose pod is absent from that node, is crashing, or has not started yet
  until: [sandbox-made, driver-registered]
  details: |
    driver name {driver} not found
    does not contain driver {driver}
  signs:
    - text: |
        not found in the list of registered CSI drivers
        CSINode ... does not contain driver
      suspected: true

- code: provider-lacks-pod-feature
  sees: "`unsupported fieldPath: status.podIP` in a virtual kubelet's log, and a pod that stays `Pending`"
  cause: the virtual node does not implement a feature that the pod uses
  summary: the virtual node does not support {field|a feature that the pod uses}
  fix: take {field|that field} out of the pod, or run it on a real node
  explains: [daemonset-on-virtual-node]
  signs:
    - text: |
        unsupported fieldPath: {field}
    - text: |
        (does not support|do not support|not supported|unsupported|which is of an unsupported type)
      with: |
        (in the provider|ProviderFailed|ProviderCreateFailed)

- code: provider-network-unsupported
  sees: "`No 'zun.vif_translators' driver found`"
  cause: Zun has no driver for the kind of port that Neutron made, such as a Linux bridge's
  summary: Zun cannot plug a port of this kind[[, {type}]]
  fix: use Open vSwitch as Neutron's driver, or a newer Zun that supports this one
  explains: [daemonset-on-virtual-node, cni-output-malformed]
  details: |
    looking for '{type}
  signs:
    - text: |
        vif_translators' driver found
        No 'zun.cni.binding' driver found
        (Unsupported VIF type|Unexpected vif_type)

- code: daemonset-on-virtual-node
  sees: '`skipping sync of pod ... in "Failed" phase`, with ever new names'
  cause: a node agent that tolerates every taint landed on a virtual node, which cannot run it, and its DaemonSet keeps replacing it
  summary: a DaemonSet's pods[[, such as {pod},]] fail in a loop on a virtual node
  fix: give the DaemonSet a node affinity of `type NotIn [virtual-kubelet]`
  check: kubectl get pods -A -o wide | grep virtual
  suspects: an ordinary pod that the provider failed to run
  details: |
    sync of pod "{pod}" in
  signs:
    - text: |
        skipping sync of pod ... in "Failed" phase
        Found failed daemon pod ... on node virtual
      with: |
        (kube-system/|kube-proxy|calico|flannel|exporter|daemon|-ds-|agent|fluent|csi|-node-)
    - text: |
        skipping sync of pod ... in "Failed" phase
      suspected: true

- code: kvm-device-unavailable
  sees: "`Insufficient devices.kubevirt.io/kvm`"
  cause: no node has /dev/kvm, usually because it is a VM without nested virtualisation
  summary: no node offers a KVM device
  fix: turn on virtualisation in the firmware or nested virtualisation in the hypervisor, or set KubeVirt's `useEmulation`
  check: ls -l /dev/kvm; grep -cE 'vmx|svm' /proc/cpuinfo
  suspects: a device plugin (virt-handler) that is not running, or cannot register
  explains: [pod-unschedulable]
  until: [scheduled]
  signs:
    - text: |
        Could not access KVM kernel module
        failed to initialize KVM: (No such|Permission denied|Operation not permitted)
        /dev/kvm(: no such file or directory| not present| does not exist| is missing)
      without: |
        (falling back|Back to tcg|using software emulation)
    - text: |
        Insufficient devices.kubevirt.io/kvm
      suspected: true

- code: host-port-taken
  sees: "`didn't have free ports for the requested pod ports`"
  cause: another pod claims the host port; such a claim is a NAT rule, and shows in no list of listening sockets
  summary: a host port that the pod asks for[[, {port},]] is already taken
  fix: change the port, or remove its holder, which `kubectl get pods -A -o 'custom-columns=POD:.metadata.name,PORTS:.spec.containers[*].ports[*].hostPort'` shows
  explains: [pod-unschedulable]
  until: [scheduled]
  signs:
    - text: |
        have free ports for the requested pod ports
        (Predicate NodePorts failed|PodFitsHostPorts)
        (cannot open hostport|unable to open host port) {port:number}
        :{port:number} failed: port is already allocated

- code: pod-unschedulable
  sees: "`FailedScheduling`, and `0/N nodes are available`"
  cause: on every node, a taint, a selector, a lack of resources or an unbound claim stands in the way
  summary: no node can take the pod[[ ({reasons})]]
  fix: add the toleration, correct the selector or the claim, or lower the request
  until: [scheduled]
  details: |
    nodes are available: {reasons:text}(. preemption|, preemption|. no new claims)
    nodes are available: {reasons:text}
    Insufficient {resource}
  signs:
    - text: |
        (had untolerated taint|had taint) \{{taint}(:|\})
      without: &other-cause |
        (free ports for the requested|devices.kubevirt.io/kvm|node.kubernetes.io/disk-pressure)
      with: |
        nodes are available: {count:number} node\(s\) had (untolerated |)taint
      unless: [short-of-resources]
      fix: add a toleration for {taint} to the pod, or end what the taint stands for; `kubectl describe nodes` shows each node's
    - text: |
        nodes are available: ...Insufficient
      without: *other-cause
      fix: lower the pod's request for {resource|that resource}, or add a node that has room
    - text: |
        unbound (immediate |)PersistentVolumeClaims
      fix: run `kubectl describe pvc` to see why the claim has no volume; often there is no default StorageClass
    - text: |
        /{nodes:number} nodes are available
        no nodes available to schedule pods
        Warning FailedScheduling
      without: *other-cause
