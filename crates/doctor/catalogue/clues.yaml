# What is no fault in itself, but ends, settles or tells apart the kinds that refer to it.

# Recoveries

scheduled:
  per-pod: true
  text: |
    Normal (Scheduled|Pulling|Pulled|Created|Started)
    Successfully bound pod to node
sandbox-made:
  per-pod: true
  text: |
    Normal (Pulling|Pulled|Created|Started)
    (returns sandbox id|Observed pod startup duration)
pulled:
  per-pod: true
  text: |
    Normal (Pulled|Created|Started)
    Observed pod startup duration
started:
  per-pod: true
  text: |
    Normal Started
    Observed pod startup duration
node-ready:
  text: |
    (Node became ready|as it just became ready|status is now: NodeReady|event="NodeReady"|Recording NodeReady event)
runtime-up:
  text: |
    (containerd successfully booted|containerd is now running|Container runtime initialized)
api-reached:
  text: |
    (Caches are synced|Caches populated for|Node controller sync successful)
pod-range-given:
  text: |
    (Updating Pod CIDR|Set node PodCIDR|Wrote subnet file to|Received own node information from API server)
disk-freed:
  text: |
    status is now: NodeHasNoDiskPressure
    Eviction manager: able to reduce ... pressure without evicting
driver-registered:
  text: |
    Register new plugin with name
pods-ready:
  text: |
    (1/1 Running|2/2 Running|3/3 Running|ContainersReady True)
  without: &stuck |
    (0/1 Running|0/2 Running|1/2 Running|CrashLoopBackOff|ContainerCreating|Terminating|0/1 Init|0/1 Error|0/1 Pending|ContainersReady False)
pods-stuck:
  text: *stuck
nodes-ready:
  text: |
    (KubeletReady|Ready control-plane|Ready <none>)
  without: |
    NotReady
crictl-answered:
  text: |
    (CONTAINER IMAGE CREATED|POD ID CREATED STATE|IMAGE TAG IMAGE ID|RuntimeApiVersion:)

# Listings

rule-listing:
  text: |
    from all lookup (local|main|default)
endpoint-listing:
  text: |
    ENDPOINTS AGE
    (Endpoints:|Addresses:) {first:ip}
search-list:
  text: |
    search {first}(.svc.| nameserver| options ndots)
file-listed:
  text: |
    (rwxr-xr-x|rwxrwxr-x|rwxrwxrwx|dynamically linked, interpreter|Requesting program interpreter)

# Circumstances

add-failed:
  text: |
    (failed \(add\)|failed to setup network for sandbox|Error when processing addNetwork|invalid status code from CNI daemon|ADD failed)
added-before:
  text: |
    (Pod sandbox changed|AddedInterface|returns sandbox id|ADD succeeded|ADD success|ADD finished|ADD completed|ADD ok|Successfully added|Returning VIF|Normal Started|Attempt:1)
    (addNetwork|CNI ADD|cmdAdd) ...(202|200 OK|succe)
cri-in-disabled-plugins:
  text: |
    disabled_plugins = [("cri"|"io.containerd.grpc.v1.cri")
  without: |
    # disabled_plugins
firewall:
  text: |
    (firewalld|firewall-cmd|icmp-host-prohibited|admin-prohibited|admin prohibited|FINAL_REJECT|filter_FWD|[UFW BLOCK])
  without: |
    (inactive \(dead\)|not running|firewalld inactive)
forwarding-pod:
  text: |
    (svclb|klipper|lb-port-|lb-tcp-|allow_ip_forwarding|CrashLoopBackOff|kubectl exec|kubectl logs)
forwarding-read:
  text: |
    /proc/sys/net/(ipv4/ip_forward|ipv6/conf/all/forwarding)
huge-file-limit:
  text: |
    (1073741816|1073741815|LimitNOFILE=infinity)
kubelet-uses-systemd:
  text: |
    cgroupDriver: systemd
loader-error:
  text: |
    (cannot execute: required file|bad interpreter|GLIBC_2.)
millibytes:
  text: |
    memory(:|=) {amount:number}m~i
netlink-traceback:
  text: |
    (pyroute2|/netlink/)
other-network:
  text: |
    (calico|cilium|kube-router|weave|kube-ovn|ovn-kube|ovnkube|antrea|kuryr|contiv|multus|canal|romana|terway|contrail|nsx-node|aws-node|plugin type=)
pod-network:
  text: |
    (pod sandbox|PodSandbox|ContainerCreating|/cni/|cni.go|netplugin)
rejection-logged:
  text: |
    (FINAL_REJECT|_REJECT: IN=|unreachable - admin prohibited)
restarting:
  text: |
    (CrashLoopBackOff|Back-off restarting failed container)
    SandboxChanged {age} \(x
rule-deleted:
  text: |
    (Delete toContainer rule|Deleted toContainer rule|Received CNI del request)
runtime-uses-cgroupfs:
  text: |
    (SystemdCgroup = false|"SystemdCgroup": false|Cgroup Driver: cgroupfs|cgroup_manager = "cgroupfs")
sandbox-error:
  text: |
    (FailedCreatePodSandBox|Failed to create pod sandbox|FailedKillPod)
shell-not-found:
  text: |
    (command not found|executable file not found)
    (sh|sh: {line:number}|line {line:number}|exec): {command}: not found
short-of-resources:
  text: |
    nodes are available: ...(Insufficient|didn't match|Too many pods)

# Errors that healthy nodes log. They are never shown as unknown failures.

noise:
  text: |
    (skip loading plugin|skip plugin|devmapper not configured|could not use snapshotter|failed to load plugin io.containerd.snapshotter)
    (failed to initialize a tracing processor|no OpenTelemetry endpoint|failed to load cni during init|failed to reload cni configuration after receiving fs change)
    (Nameserver limits exceeded|Nameserver limits were exceeded|Search Line limits were exceeded|No files matching import glob)
    (invalid capacity 0 on image filesystem|Image garbage collection failed once|unable to find data in memory cache|Failed to get system container stats)
    (Skipping pod synchronization|container runtime status check may not have completed yet|PLEG is not healthy: pleg has yet to be successful)
    (failed to get summary stats|failed to check if we have separate container filesystem|Failed to get the info of the filesystem with mountpoint|Unable to fetch container log stats)
    (Error getting the current node from lister|Error getting node|Failed to get node when trying to set owner ref|Failed to ensure lease exists, will retry|nodes have not yet been read at least once)
    (Failed creating a mirror pod|Error while dynamically probing plugins|FlexVolume: driver call failed|Failed to unmarshal output for command: init)
    (ContainerStatus from runtime service failed|DeleteContainer returned error|an error occurred when try to find container|could not find container|No such container)
    (the object has been modified; please apply your changes|too old resource version|very short watch|http: TLS handshake error|use of closed network connection)
    (failed to sync configmap cache|failed to sync secret cache|kube-root-ca.crt" not registered|RemoveStaleState|Failed to process watch event|orphaned pod)
    (failed to delete shim|cleaning up dead shim|cleaning up after shim disconnected|ttrpc: closed|copy shim log|failed to read init pid file)
    (couldn't get resource list for metrics|v1beta1.metrics.k8s.io|unable to retrieve the complete list of server APIs|stale GroupVersion discovery|Failed probe" probe="metric-storage-ready)
    (error retrieving resource lock|error initially creating leader election record|Unable to remove old endpoints from kubernetes service|Found stale data, removed previous endpoints)
    (system:kube-scheduler" cannot|Kube-proxy configuration may be incomplete or incorrect|running in UserNS, ignoring|RuntimeConfig from runtime service failed)
    (runtime core not ready|Waiting to retrieve agent configuration|Waiting to retrieve kube-proxy configuration|Sending HTTP 503 response|Sending HTTP/1.1 503 response|apiserver not ready)
    (Readiness probe failed|Startup probe failed|Still waiting on: "kubernetes"|context canceled)
    (Failed to read data from checkpoint|Failed to set rlimit on max file handles|The watchlist request ended with an error|Post-timeout activity|legacy-service-account-token-tracking)
    (apiserver was unable to write a|apiserver received an error that is not an metav1.Status|http: Handler timeout|container factory failed|TLS certificates not provided)
    (Error proxying data from client to backend|Error proxying data from backend to client)
