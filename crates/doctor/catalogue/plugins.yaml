# Network plugins and their agents.

- code: cni-plugin-not-in-bin-dir
  sees: '`failed to find plugin "NAME" in path [FOLDER]`'
  cause: the network's installer and the runtime use different folders, or the plugin was never installed
  summary: the runtime cannot find the plugin {plugin}[[ in {folders}]]
  fix: make the network's installer write to {folders|the folder that the runtime searches}, or point the runtime's `bin_dir` at the folder that has {plugin|the plugin}
  until: [sandbox-made]
  signs:
    - text: |
        failed to find plugin "{plugin}" in path [{folders:text}]
        (failed to|could not) find (CNI |)plugin "{plugin}" in (path|/)
        failed to find plugin {plugin} in paths
        could not find "{plugin}" plugin

- code: cni-binary-overwritten-while-running
  sees: "`cannot create regular file ...: Text file busy` from a network's installer"
  cause: a call to the plugin is still waiting for the agent, whose installer cannot overwrite a running file
  summary: the installer cannot overwrite {path|a plugin}, because a call to it is still running
  fix: on the node, remove the plugin's file or end the process that runs it, and have the installer copy to a new name and rename
  explains: [leftover-cni-config]
  details: |
    {path:path}': Text file busy
  signs:
    - text: |
        Text file busy
      with: |
        (cni|multus|calico|cilium|flannel|kubernetes/bin)

- code: cni-cache-file-empty
  sees: "`cached result: decoding version from network config: unexpected end of JSON input`"
  cause: a state file of the plugin call was left empty, usually by a crash or a full disk
  summary: the cached result of the network[[ {network}]] is empty or cut short, so the pod cannot be torn down
  fix: on the node, run `find /var/lib/cni -type f -size 0 ! -name lock -delete`
  details: |
    network "{network}" cached result
  signs:
    - text: |
        cached (result|config): ...(unexpected end of JSON input|invalid character)
        (failed to unmarshal|error unmarshalling|error decoding) cached ...(unexpected end of JSON input|invalid character)
        failed to parse netconf: unexpected end of JSON input
        (/var/lib/cni/|consumeScratchNetConf)...unexpected end of JSON input
    - text: |
        decoding version from network config: unexpected end of JSON input
      with: |
        (destroy network|KillPodSandbox|teardown|tear down|failed \(delete\)|StopPodSandbox|from CNI network)

- code: cni-output-malformed
  sees: "`invalid character '{' after top-level value`"
  cause: the plugin printed a result and then an error, or other text beside its JSON, which hides its real error
  summary: the plugin[[ {plugin}]] printed more than one JSON document, or text beside it[[; its real error is "{error}"]]
  fix: update the plugin, and read its own log for the error behind this one
  check: journalctl -u kubelet -u containerd -u crio | grep 'after top-level value'
  suspects: any other program or file that gives two JSON documents, if no line names a network or a sandbox
  until: [sandbox-made]
  details: |
    plugin type="{plugin}" (name=|failed)
    diagnostic message ..."msg": "{error:text}"(\}|, "details"|, "code")
  signs:
    - text: |
        invalid character '\{' after top-level value
        invalid character ... (after top-level value|looking for beginning of value)
        netplugin failed but error parsing its diagnostic message
      with: |
        (cni|netplugin|plugin type=|network for sandbox|network config|pod network|adding network|to network|set up pod)
      without: |
        (cached result|cached config|loading CNI config|load CNI config|parsing configuration)
        diagnostic message "": unexpected end
    - text: |
        invalid character '\{' after top-level value
      without: |
        (cached result|cached config|loading CNI config|load CNI config|parsing configuration)
      given: [pod-network]
    - text: |
        invalid character '\{' after top-level value
      without: |
        (cached result|cached config|loading CNI config|load CNI config|parsing configuration)
      last-resort: true
      suspected: true
      summary: something printed two JSON documents where one was expected, as a failing network plugin does

- code: cni-token-expired
  sees: "`error getting ClusterInformation: connection is unauthorized`"
  cause: the token in the plugin's kubeconfig on the node has expired or been revoked, and was not refreshed
  summary: the API server rejects the token that the plugin[[ {plugin}]] keeps on the node
  fix: restart the network's agent on that node, which writes a new token; then upgrade it or turn on its token refresh, and check the node's clock
  until: [sandbox-made]
  details: |
    plugin type="{plugin}" (name=|failed)
  signs:
    - text: |
        connection is unauthorized
      without: |
        is forbidden
    - text: |
        : Unauthorized
        the server has asked for the client to provide credentials
        token (has|is) expired
      with: |
        (plugin type=|Multus:|network for sandbox|cni.go:|to CNI network|NetworkPlugin cni|ClusterInformation)

- code: proxy-env-captures-cluster-traffic
  sees: "a plugin's call to the API server ends in `Service Unavailable`, `Forbidden`, or a certificate for other addresses"
  cause: plugins inherit the runtime's HTTP proxy, and `NO_PROXY` does not cover the cluster's ranges
  summary: calls to the API server[[ at {address}]] seem to be answered by an HTTP proxy
  fix: add the Service, pod and node ranges[[, which include {address},]] to `NO_PROXY` in the runtime's environment, and restart it
  check: systemctl show --property=Environment containerd crio docker kubelet k3s
  suspects: an API server that is down behind its load balancer, or whose certificate lacks the Service address
  until: [sandbox-made]
  details: |
    https://([|){address:ip}
  signs:
    - text: |
        proxyconnect tcp
        Tunnel Connection Failed
      with: |
        (clusterinformations|/api/v1/|/apis/)
      summary: calls to the API server[[ at {address}]] are sent to an HTTP proxy
    - text: |
        clusterinformations/default": (Service Unavailable|Forbidden|Bad Gateway|Gateway Time|Proxy Auth|Method Not Allowed|Bad Request|Not Found|Internal Server Error|EOF|unexpected EOF|net/http: TLS handshake timeout)
        https://([|){address:first-ip}(]|)(:443|)/(api|version)({rest}|)(?{query:text}|)": (Service Unavailable|Forbidden|Bad Gateway|Gateway Time|Proxy Auth)
        (:443/api|:443/version|:443/healthz|ClusterInformation)...certificate is valid for ... not {address:first-ip}
      without: |
        (failed to pull|/v2/)
      suspected: true

- code: cni-agent-rate-limited
  sees: "`[429] putEndpointIdTooManyRequests`"
  cause: pods start on the node faster than the network's agent accepts them
  summary: the network's agent is refusing new pods with 429, Too Many Requests
  fix: start pods more slowly, or raise the agent's `api-rate-limit`; if it lasts after the burst, restart the agent
  until: [sandbox-made]
  signs:
    - text: |
        (putEndpointId|deleteEndpointId|deleteEndpoint|patchEndpointId|getEndpointId)TooManyRequests
        Not processing API request. Wait duration
        timed out while waiting to be served with ... parallel requests
    - text: |
        (status 429|code 429|[429]|Too Many Requests)
      with: |
        (plugin type=|unable to create endpoint|network for sandbox|cni.go:|to CNI network)

- code: cni-agent-lacks-privilege
  sees: "`Operation not permitted` from netlink, in a network agent's log"
  cause: the agent runs without `CAP_NET_ADMIN`
  summary: the kernel refuses the network agent's changes, because it lacks CAP_NET_ADMIN
  fix: add NET_ADMIN to the agent's `securityContext.capabilities`, or to `AmbientCapabilities` in its unit, or run it as root
  explains: [leftover-cni-config, cni-output-malformed]
  signs:
    - text: |
        NetlinkError(:|) \(1, 'Operation not permitted'
        RTNETLINK answers: Operation not permitted
        (Permission denied|Operation not permitted) \(you must be root\)
        (SIOCSIFFLAGS|SIOCSIFADDR|SIOCADDRT|TUNSETIFF)(\)|): Operation not permitted
    - text: |
        Operation not permitted
      with: |
        (netlink|pyroute2|veth|vxlan|registering network|flannel exited|NET_ADMIN)
        (add|create|creating|adding|set|setting|replace|delete|ensure)(| a| the| new) (route|link|bridge|address|addr|rule|qdisc|interface|tunnel|dummy)
    # A traceback names the library many lines before the error.
    - text: |
        [Errno 1] Operation not permitted
      given: [netlink-traceback]

- code: bridge-has-wrong-address
  sees: '`"cni0" already has an IP address different from`'
  cause: the bridge still holds an address from an earlier pod range, or from another network's config
  summary: the bridge {bridge|of the pods} holds an address that is not {range|in the node's pod range}
  fix: on the node, remove any rival file from /etc/cni/net.d and run `ip link delete {bridge|cni0}`; the plugin makes it again
  until: [sandbox-made]
  details: |
    "{bridge}" already has an IP
    different from {range:range}
  signs:
    - text: |
        already has an IP address different from

- code: ipv6-disabled-on-host
  sees: '`could not add IP address to "cni0": permission denied`'
  cause: the network's config has an IPv6 range, but IPv6 is turned off on the host
  summary: the kernel refuses an address on {link|the pod's link}, as it does for IPv6 while that is off
  fix: run `sysctl -w net.ipv6.conf.all.disable_ipv6=0 net.ipv6.conf.default.disable_ipv6=0`, or take the IPv6 range out of the file in /etc/cni/net.d
  until: [sandbox-made]
  signs:
    - text: |
        could not add IP address (... |)to "{link}": permission denied
        failed to add IP addr ... to "{link}": permission denied
        failed to set bridge addr: ...permission denied
        IPv6 is disabled on (this device|nexthop device)
    - text: |
        /proc/sys/net/ipv6/...: no such file or directory
      with: |
        (plugin type=|network for sandbox|cni.go:|to CNI network)
      summary: the plugin needs IPv6, which this kernel was booted without
      fix: take `ipv6.disable=1` off the kernel's command line, or the IPv6 range out of the file in /etc/cni/net.d

- code: cloud-subnet-no-free-prefix
  sees: "`There aren't sufficient free Ipv4 addresses or prefixes` in the plugin's log, and `failed to assign an IP address` on the pod"
  cause: in prefix mode a node needs a whole free /28, and the subnet's free addresses are scattered
  summary: the subnet[[ subnet-{subnet}]] has no whole prefix left to give the node
  fix: reserve space for prefixes in the subnet, add a subnet, or turn prefix delegation off
  check: aws ec2 describe-subnets[[ --subnet-ids subnet-{subnet}]] --query 'Subnets[].AvailableIpAddressCount'
  suspects: a subnet that is simply full (the count is near 0), or a node at its limit of interfaces
  explains: [ipam-leaked-leases]
  until: [sandbox-made]
  details: |
    subnet-{subnet}
  signs:
    - text: |
        There aren't sufficient free Ipv4 addresses or prefixes
        InsufficientCidrBlocks
        does not have enough free cidr blocks
      suspected: true
    - text: |
        InsufficientFreeAddressesInSubnet
        no available IP/Prefix addresses
        failed to assign an IP address to container
      suspected: true
      summary: the cloud's network plugin has no address for the pod, perhaps for want of a free prefix

- code: ipam-leaked-leases
  sees: "`no IP addresses available in range set`"
  cause: lease files outlived their sandboxes, as after a crash or a failed teardown
  summary: every address of the node's pod range[[ {first}-{last}]] is leased, perhaps to pods that are gone
  fix: remove each file in /var/lib/cni/networks/NETWORK whose sandbox `crictl pods` does not list
  check: ls /var/lib/cni/networks/*/ | grep -c '^[0-9]'; crictl pods -q --state ready | wc -l
  suspects: a range that is really full, in which case the two counts are alike
  until: [sandbox-made]
  details: |
    range set: {first:ip}-{last:ip}
  signs:
    - text: |
        no IP addresses available in (range|network)
        failed to allocate for range ...no IP addresses
        Failed to allocate address: No available addresses
        (range is full|No more free affine blocks|all CIDR ranges are exhausted|Could not allocate IP in range)
      without: |
        (clusterIP|nodePort|serviceIP)
      suspected: true

- code: cni-repeated-add
  sees: ADD fails with "exists" or "not found", after an ADD for the same pod has succeeded
  cause: the sandbox was replaced with no DEL, or the plugin keys its state on the pod's name
  summary: the plugin[[ {plugin}]] was asked to add a pod that it seems to have added already
  fix: delete the pod, and update the plugin and the runtime
  check: journalctl -u containerd -u crio -u kubelet | grep -E 'RunPodSandbox|StopPodSandbox|TearDown'
  suspects: two networks that use one interface name, or a link left by another program
  explains: [cgroup-driver-mismatch]
  until: [sandbox-made]
  details: |
    plugin type="{plugin}" (name=|failed)
  signs:
    - text: |
        container veth name ... already exists
        duplicate allocation is not allowed
        (Cannot create namespace file|failed to rename link|failed to make veth pair|failed to add veth|error adding host side routes)...(file exists|already exists)
      suspected: true
    - text: |
        (already exists|file exists|already attached|already allocated|already in use)
      with: |
        (failed \(add\)|setup network for sandbox|cni.go:|to CNI network|failed to set up pod|cmdAdd|CNI ADD|addNetwork|ADD failed|error adding network)
      suspected: true
    - text: |
        (not found|NotFound|could not be found|does not exist|already exists|file exists)
      with: |
        (failed \(add\)|setup network for sandbox|cni.go:|to CNI network|failed to set up pod|cmdAdd|CNI ADD|addNetwork|ADD failed|ADD request|error adding network|processing ADD)
      without: |
        (executable file not found|GLIBC|Table does not exist)
      given: [added-before]
      suspected: true
    # An agent's traceback ends many lines after it names the call.
    - text: |
        (NotFound: |could not be found|AlreadyExists: |NetlinkError: \(17|NetlinkError: \(19)
      given: [add-failed]
      last-resort: true
      suspected: true

- code: leftover-cni-config
  sees: "`subnet.env: no such file or directory`, or a network agent's socket that is not there"
  cause: a network add-on was removed, but its file in /etc/cni/net.d still comes first
  summary: the node is configured for {plugin|a network}, whose agent is not running there
  fix: delete that network's file from /etc/cni/net.d on the node, and restart the runtime
  check: kubectl get pods -A -o wide | grep -E 'flannel|cilium|calico|weave|multus|ovn|antrea|aws-node'
  suspects: an agent that is installed, but is crashing or has not started yet; its own log then says why
  until: [sandbox-made]
  details: |
    plugin type="{plugin}" (name=|failed)
    (/run|/var/lib)/{plugin}/
  signs:
    - text: |
        subnet.env: no such file or directory
        /var/lib/calico/nodename: no such file or directory
        (calico-kubeconfig|multus.kubeconfig|istio-cni-kubeconfig|istio-cni.kubeconfig): no such file or directory
        cilium.sock: connect: (no such file or directory|connection refused)
        unable to connect to Cilium (daemon|agent)
        127.0.0.1:6784: (connect|getsockopt): connection refused
        error getting ClusterInformation: (resource does not exist|the server could not find the requested resource)
      suspected: true
    - text: |
        (.sock|127.0.0.1:{port:number}): connect: (no such file or directory|connection refused)
      with: |
        (plugin type=|network for sandbox|cni.go:|to CNI network|NetworkPlugin cni)
      without: |
        127.0.0.1:6443
      suspected: true

- code: pod-ip-forward-off
  sees: a load balancer's pod, such as k3s's `svclb`, exits just after it reads `ip_forward`
  cause: the plugin turns forwarding off in each pod's namespace, as Calico does by default
  summary: the pod needs IP forwarding, which is off in its network namespace
  fix: 'allow it in the plugin; for Calico, set `"container_settings": {"allow_ip_forwarding": true}`, or `containerIPForwarding: Enabled`'
  signs:
    - text: |
        cat /proc/sys/net/ipv4/ip_forward ...('[' 0 '!=' 1|'[' 0 = 0|exit 1)
        can't create /proc/sys/net/ipv4/ip_forward ... exit 1
      without: |
        '[' 1 '!=' 1
    # With a time before it, each line of the script's trace is an entry of its own.
    - text: |
        + '[' 0 '!=' 1
      given: [forwarding-read]
    - text: |
        (ip_forward = 0|ip_forward: 0|ip_forward 0|ip_forward is 0|ip_forward is not enabled|ip_forward is disabled|IP forwarding is disabled|IP forwarding is not enabled)
      given: [forwarding-pod]
