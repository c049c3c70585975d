# Container runtimes, and the host beneath them.

- code: overlay-unsupported-on-data-dir
  sees: "`failed to mount overlay: invalid argument`"
  cause: the runtime's data folder is on a filesystem that cannot back an overlay, such as another overlay, NFS or older ZFS
  summary: the filesystem of {folder|the runtime's data folder} cannot back an overlay
  fix: move {folder|the data folder} to ext4 or XFS (in a container, to a volume), or use the `native` or `fuse-overlayfs` snapshotter
  explains: [cri-socket-unreachable, cri-plugin-disabled]
  details: |
    cannot be enabled for "{folder:path}",
  signs:
    - text: |
        failed to mount overlay: invalid argument
        snapshotter cannot be enabled for
        (error creating overlay mount to|creating overlay mount to) ...: invalid argument
        failed to mount rootfs component ...overlay...: invalid argument
        fstype: overlay, ...err: invalid argument
        overlayfs: (filesystem on ... not supported|upper fs missing required features)
        (is not supported over|backing file system is unsupported for this graph driver|does not support d_type)
      with: |
        (overlay|graph driver)
      without: |
        skip plugin
    - text: |
        failed to mount rootfs component: invalid argument

- code: cri-plugin-disabled
  sees: "`unknown service runtime.v1.RuntimeService`, or `v1alpha2`"
  cause: containerd's CRI plugin is disabled, as in Docker's packages, or it speaks only the other version of the CRI
  summary: the runtime answers, but does not serve the CRI[[ ({version})]]
  fix: take `cri` out of `disabled_plugins` in /etc/containerd/config.toml, and restart containerd
  check: sudo ctr plugins ls | grep cri; containerd --version
  suspects: a CRI plugin that failed to load, or a version mismatch (v1 needs containerd 1.6, and 2.0 dropped v1alpha2)
  explains: [cri-socket-unreachable]
  signs:
    - text: |
        unknown service runtime.{version}.(RuntimeService|ImageService)
        CRI {version} (runtime|image) API is not implemented
        unknown service runtime.(RuntimeService|ImageService)
      suspected: true
      confirmed-by: [cri-in-disabled-plugins]

- code: cri-socket-unreachable
  sees: "`failed to connect to all addresses`, or a failed dial of the runtime's socket"
  cause: the runtime is down, is at another path, or its socket is closed to this user
  summary: the container runtime's socket[[ {socket}]] cannot be reached
  fix: start the runtime, point the client at the socket that it serves, or give this user the socket's group
  check: ls -l {socket|/run/containerd/containerd.sock}; systemctl status containerd crio
  suspects: a client that looks at the wrong socket
  until: [runtime-up, node-ready]
  details: |
    (dial unix |unix://|unix:|failed to dial ){socket:path}(:|,)
  signs:
    - text: |
        (containerd|crio/crio|dockershim|cri-dockerd|criproxy|virtlet|docker).sock: connect: permission denied
        (containerd|crio/crio|cri-dockerd).sock: (connect failed: |)Permission denied
        permission denied while trying to connect to the Docker
      # Every kubelet tries each runtime that its cAdvisor knows.
      without: &cadvisor |
        container factory (registration |)failed
      summary: the container runtime's socket[[ {socket}]] is closed to this user
      fix: run the client as root, or give the socket a group that this user is in (`gid` under `[grpc]` in containerd's config)
    - text: |
        (containerd|crio/crio|dockershim|cri-dockerd|criproxy|virtlet|docker).sock(: connect: no such file|: connect: connection refused|: timeout|: context deadline exceeded)
        validate CRI {version} (runtime|image) API for endpoint ...(code = Unavailable|code = DeadlineExceeded)
        make sure you are running as root and the (runtime|endpoint) has been started
        failed to connect: failed to connect: context deadline exceeded
        Cannot connect to the Docker daemon at
      without: *cadvisor
      unless: [crictl-answered]
      suspected: true
    - text: |
        failed to connect to all addresses
      without: |
        (ipv4:|ipv6:)
      suspected: true

- code: cgroup-driver-mismatch
  sees: "`Pod sandbox changed, it will be killed and re-created.` again and again, with no error"
  cause: the kubelet uses the systemd cgroup driver and the runtime cgroupfs, or the reverse, so systemd removes the pods' cgroups
  summary: the kubelet and the runtime use different cgroup drivers
  fix: use systemd in both, with `SystemdCgroup = true` in containerd's config and `cgroupDriver` in the kubelet's, and restart them
  check: sudo sh -c 'containerd config dump | grep SystemdCgroup; grep cgroupDriver /var/lib/kubelet/config.yaml'
  suspects: a node or runtime that restarted, or a sandbox killed for lack of memory
  signs:
    - text: |
        cgroup driver: "{kubelet}" is different from (docker|runtime|crio) cgroup driver
        expected cgroupsPath to be of format "slice:prefix:name"
        (did not receive slice as parent|cgroup-parent for systemd cgroup should be a valid slice)
        cri-o configured with (cgroupfs|systemd) cgroup manager, but received
    - text: &sandbox-changed |
        Pod sandbox changed, it will be killed and re-created
      given: [kubelet-uses-systemd, runtime-uses-cgroupfs]
    - text: *sandbox-changed
      given: [restarting]
      unless: [sandbox-error]
      last-resort: true
      suspected: true
      summary: &replaced sandboxes are replaced with no error, as when the kubelet and the runtime use different cgroup drivers
    - text: *sandbox-changed
      unless: [sandbox-error, started]
      last-resort: true
      suspected: true
      summary: *replaced

- code: oci-runtime-too-old
  sees: "`container create failed: unknown version specified`"
  cause: crun is older than the version of the OCI spec that CRI-O or containerd writes
  summary: the OCI runtime rejects the version of the spec that it is given
  fix: upgrade crun (to 1.14.3 or later), or have the runtime use the one that it ships with
  signs:
    - text: |
        unknown version specified
        (unsupported OCI version|unsupported ociVersion|unsupported OCI spec version)
      with: |
        (container|crun|runc|OCI runtime|OCI version|ociVersion|OCI spec|sandbox|shim)

- code: runtime-swapped-over-old-state
  sees: "``missing field `ociVersion` `` while a container is removed"
  cause: runc was replaced by another OCI runtime, which cannot read the state of the containers that runc made
  summary: the OCI runtime cannot read the state of a container that another runtime seems to have made
  fix: put the old runtime back, drain the node, and then swap; or reboot. Give each runtime a state folder of its own
  signs:
    - text: |
        missing field `(ociVersion|oci_version)`
        could not load state for container ...(missing field|unknown field|invalid type)

- code: image-store-corrupt-after-power-loss
  sees: "`error creating pod sandbox with name ...: layer not known`, after a hard stop"
  cause: the records of images reached the disk, but their layers did not
  summary: the image store lists layers that it no longer has
  fix: stop the kubelet and the runtime, clear the image store (for CRI-O, `crio wipe -f`), and start them so that images are pulled again
  check: journalctl --list-boots; last -x | grep -E 'crash|shutdown' | head
  suspects: a collection that ran in the middle of a pull, if the node did not stop hard; removing that one image is then enough
  explains: [slow-disk-create-timeout]
  signs:
    - text: |
        layer not known
        missing parent ... bucket: not found
        failed to stat parent: stat ...snapshots/...no such file or directory
        readlink /var/lib/...overlay...: (invalid argument|no such file or directory)
        (failed to get layer|error getting layer) ...layer does not exist
        error recreating the missing symlinks
    - text: |
        parent snapshot ... does not exist: not found
        failed to get reader from content store: content digest ...: not found
      suspected: true

- code: disk-pressure
  sees: "`over the high threshold`, `failed to garbage collect required amount of images`, or evicted pods"
  cause: the disk is past a threshold, which is a percentage and so can be reached with many gigabytes free
  summary: the node's disk is[[ {usage}% full,]] past the kubelet's threshold[[ of {threshold}%]]
  fix: free space on the filesystems of the kubelet and the images, or change `imageGCHighThresholdPercent` and `evictionHard`
  explains: [pod-unschedulable, sandbox-image-garbage-collected, image-not-found, registry-denied, registry-unreachable]
  until: [disk-freed]
  details: |
    (is at |usage=){usage:number}
    (threshold \(|highThreshold=){threshold:number}
  signs:
    - text: |
        over the high threshold
        failed to garbage collect required amount of images
        (The node had condition: [DiskPressure|The node was low on resource: ephemeral-storage|The node was low on resource: [DiskPressure)
        The node was low on resource: (nodefs|imagefs)
        wanted to free {wanted:number} bytes, but freed
        (NodeHasDiskPressure|KubeletHasDiskPressure|FreeDiskSpaceFailed)
        (taint \{|taint\(s\) \{|Taints:)node.kubernetes.io/disk-pressure
        (attempting to reclaim|must evict pod\(s\) to reclaim)( resourceName=|)ephemeral-storage

- code: sandbox-image-garbage-collected
  sees: "`failed to get sandbox image ... 401 Unauthorized`, on a node that used to work"
  cause: image collection removed the pause image, which the runtime has no credentials to pull again
  summary: the node lacks the pause image[[ {image}]], and cannot pull it
  fix: pull it again with credentials, and pin it with `ctr -n k8s.io images label {image} io.cri-containerd.pinned=pinned`
  check: journalctl -u kubelet -u containerd | grep -iE 'Removing image|ImageDelete'
  suspects: a node that never had the image, because its name is wrong or the registry is out of reach
  until: [sandbox-made]
  signs:
    - text: |
        failed to get sandbox image "{image:image}": (failed|error|rpc|pull)
        failed pulling image "{image:image}": ...pause
        failed to get sandbox image
      suspected: true
    - text: |
        (/pause:|/pause@|/pause-amd64:)...(unauthorized|authorization failed|no basic auth credentials|403 Forbidden|access denied)
      with: |
        sandbox
      suspected: true

- code: apparmor-blocks-signals
  sees: '`unable to signal init: permission denied`, `apparmor="DENIED" operation="signal"`, and pods that stay `Terminating`'
  cause: the runtime now has an AppArmor label, and the containers' profile accepts no signals from it
  summary: the AppArmor profile[[ {profile}]] refuses signals from {peer|the runtime}, so containers cannot be stopped
  fix: upgrade containerd or CRI-O to one whose profile allows them and reboot, or add `signal (receive) peer={peer|runc},` to the profile
  details: |
    profile="{profile}" pid=
    peer="{peer}
  signs:
    - text: |
        apparmor="DENIED" operation="signal"
        (unable to signal init|unable to signal container|send signal to pidfd|kill container): permission denied
        did not terminate (successfully|sucessfully): ...signal...permission denied

- code: bpf-jit-memory-exhausted
  sees: "`error loading seccomp filter: errno 524`"
  cause: the kernel's allowance for compiled BPF is used up, by a leak in some kernels or by many filters
  summary: the kernel has no room left to compile a seccomp filter
  fix: update the kernel; meanwhile, double the sysctl `net.core.bpf_jit_limit` or reboot the node
  signs:
    - text: |
        (seccomp|BPF_PROG|load program)...(errno 524|Unknown error 524|error 524)

- code: inotify-limit-exhausted
  sees: "`failed to create fsnotify watcher: too many open files`"
  cause: the user's allowance of inotify instances or watches, shared by every container that runs as it, is used up
  summary: a user's allowance of inotify instances or watches is used up
  fix: on the host, run `sysctl -w fs.inotify.max_user_instances=8192 fs.inotify.max_user_watches=1048576`, and keep that in /etc/sysctl.d
  explains: [cri-plugin-disabled, cri-socket-unreachable, service-proxy-missing]
  signs:
    - text: |
        (fsnotify|inotify|watcher)...too many open files
        inotify_add_watch ...no space left on device
        (inotify watch limit reached|inotify instance limit reached|number of inotify instances has been reached|System limit for number of file watchers reached)
        Failed to allocate (directory watch|manager object): Too many open files
        "command failed" err="failed complete: too many open files

- code: nofile-limit-huge
  sees: "`Out of memory: Killed process` just after a container starts, with gigabytes in use"
  cause: the runtime passes on a limit of about a billion open files, and the program sizes a table from it
  summary: "{program|a program} ran out of memory, as some do when the limit on open files is huge"
  fix: set `LimitNOFILE=1048576` in the runtime's unit and restart it, or run `ulimit -n 65536` before the program
  check: grep 'open files' /proc/$(pgrep -ox 'containerd|crio')/limits
  suspects: a memory limit that is too low, or a leak; the limit on files is then about a million or less
  details: |
    Killed process {pid:number} \({program}\)
  signs:
    - text: |
        unable to allocate file descriptor table
        Not enough memory to allocate {count:number} entries for fdtab
      suspected: true
      confirmed-by: [huge-file-limit]
    - text: |
        (Out of memory: Killed process|Out of memory: Kill process|OOMKilled|cannot allocate memory|eheap_alloc|Cannot allocate)
      given: [huge-file-limit]
      suspected: true
    - text: |
        Out of memory: (Killed|Kill) process
      # A cgroup's limit is the plainer cause, except for the programs below, which are known for this.
      without: |
        Memory cgroup out of memory
      suspected: true
    - text: |
        Memory cgroup out of memory: Killed process {pid:number} \((mysqld|beam.smp|haproxy|slapd|rpcbind|rpc.statd|cupsd|xinetd|rsyslogd)\)
      suspected: true

- code: slow-disk-create-timeout
  sees: "`context deadline exceeded`, and then `failed to reserve container name`"
  cause: storage is so slow that the kubelet gives up on a create, and its retry collides with the attempt that still runs
  summary: creating a container outlasted the kubelet's deadline, and the retry collides with it
  fix: give the node a faster disk or less I/O, or raise the kubelet's `runtimeRequestTimeout`
  check: cat /proc/pressure/io
  suspects: a network plugin or a mount that hangs, or a runtime that restarted in the middle of the create
  until: [started]
  signs:
    - text: |
        failed to reserve (container|sandbox) name
        error reserving (ctr|pod) name ...name is reserved
        Kubelet may be retrying requests that are timing out in CRI-O
      suspected: true
