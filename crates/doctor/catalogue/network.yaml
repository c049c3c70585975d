# The node's own network, Services and DNS.

- code: node-has-no-pod-cidr
  sees: "`pod cidr not assigned`"
  cause: nothing gives Nodes a pod range, usually because the cluster was made without one
  summary: the Node[[ {node}]] has no pod range
  fix: run the controller manager with `--allocate-node-cidrs --cluster-cidr=RANGE` (kubeadm's `--pod-network-cidr`), or set `spec.podCIDR` on the Node
  explains: [leftover-cni-config]
  until: [pod-range-given]
  details: |
    node "{node}" pod cidr not
  signs:
    - text: |
        pod cidr not assigned
        required (IPv4|IPv6) PodCIDR not available
        most likely due to lack of PodCIDR
        (node.Spec.PodCIDR not set|Spec.PodCIDR is empty|no podCidr for node|has no PodCIDR|CIDRNotAvailable)
        the node has no IPv4 range for its pods

- code: br-netfilter-not-loaded
  sees: "`Failed to check br_netfilter`, or a missing `bridge-nf-call-iptables`"
  cause: the kernel module is not loaded, and newer installers no longer load it
  summary: the kernel module br_netfilter is not loaded
  fix: on each node, run `modprobe br_netfilter && echo br_netfilter > /etc/modules-load.d/br_netfilter.conf`
  explains: [leftover-cni-config]
  signs:
    - text: |
        Failed to check br_netfilter
        bridge-nf-call-(iptables|ip6tables)(: no such file or directory| does not exist)
        Module br_netfilter not found

- code: vxlan-module-missing
  sees: "`flannel exited: operation not supported`, or `Error registering network: operation not supported`"
  cause: the kernel has no vxlan module, as on Ubuntu for the Raspberry Pi without its extra modules
  summary: the kernel cannot make a VXLAN link
  fix: install the kernel's extra modules (on Ubuntu, `linux-modules-extra-$(uname -r)`) and run `modprobe vxlan`, or use direct routes such as flannel's host-gw
  explains: [leftover-cni-config]
  signs:
    - text: |
        (flannel exited|Error registering network|failed to register flannel network):( failed to register flannel network:|) operation not supported
        Module vxlan not found
    - text: |
        (operation not supported|Unknown device type)
      with: |
        vxlan...(operation not supported|Unknown device type)
      without: |
        (ethtool|offload)

- code: host-sysctl-read-only-when-nested
  sees: "`nf_conntrack_max: permission denied` from kube-proxy, in kind, k3d, minikube or LXC"
  cause: the setting belongs to the whole kernel, and cannot be written from a node that is a container
  summary: "{setting|a setting of the whole kernel} cannot be written from a node that is itself a container"
  fix: run kube-proxy with `--conntrack-max-per-core=0`, so that it skips the write, or set the value on the real host
  explains: [service-proxy-missing, service-address-not-routed, host-firewall-rejects-pod-traffic]
  details: |
    (open|write) {setting:path}: (permission|read-only|operation)
  signs:
    - text: |
        (nf_conntrack_max|nf_conntrack/parameters/hashsize|nf_conntrack_buckets)(: permission denied|: read-only file system|: operation not supported|: operation not permitted)
        open /proc/sys/(vm/overcommit_memory|kernel/panic|kernel/panic_on_oops|kernel/keys/root_maxkeys): (permission denied|read-only file system)
      without: |
        running in UserNS, ignoring

- code: iptables-backend-mismatch
  sees: "`can't initialize iptables table`, or `table is incompatible, use 'nft' tool`"
  cause: a container's iptables uses the legacy backend on a host that has only nftables, or the reverse
  summary: iptables[[ {version}]] cannot use the[[ {table}]] table, and seems to speak another backend than the host
  fix: use an image whose iptables has the host's backend (for Calico, `FELIX_IPTABLESBACKEND=NFT`), or switch the host to the other one
  check: iptables --version; lsmod | grep -E '^(ip_tables|iptable_nat|nf_tables)'
  suspects: a kernel module that is not loaded, or a kernel that was upgraded and not yet booted
  explains: [service-proxy-missing, service-address-not-routed, host-firewall-rejects-pod-traffic]
  details: |
    iptables v{version:number}
    initialize (iptables |ip6tables |)table `{table}':
    : table `{table}' is incompatible
  signs:
    - text: |
        can't initialize (iptables|ip6tables) table
        unable to initialize table
        is incompatible, use 'nft' tool
        (iptables/{version:number} Failed to initialize nft|iptables: Failed to initialize nft)
        Could not fetch rule set generation id: Invalid argument
        \(nf_tables\): ...(RULE_APPEND|RULE_INSERT|CHAIN_ADD|CHAIN_UPDATE) failed \((No such file|Operation not supported)
      without: |
        you must be root
      suspected: true
    - text: |
        iptables-legacy tables present
      # iptables prints it at every call on many a healthy node.
      without: |
        (level=warn|level=info|"level":"warn|"level":"info)
      last-resort: true
      suspected: true
      summary: the host has rules in both iptables backends, legacy and nftables

- code: wrong-node-interface
  sees: "`BIRD is not ready: BGP not established with`"
  cause: the agent detected the address of the wrong card, such as a VM's NAT card or a Docker bridge
  summary: the network's agent cannot reach its peers[[, such as {peer}]], and may have chosen the wrong interface
  fix: name the interface, as with Calico's `IP_AUTODETECTION_METHOD=kubernetes-internal-ip` or flannel's `--iface`
  check: kubectl get nodes -o yaml | grep -E 'IPv4Address|public-ip:|- address:'
  suspects: a firewall that blocks TCP port 179, or a peer that is down
  details: |
    established with {peer:ip}
  signs:
    # A node that has just joined says this too.
    - text: &no-peers |
        BGP not established with
      unless: [pods-ready]
      suspected: true
    - text: *no-peers
      given: [pods-stuck]
      suspected: true
    - text: |
        is already using the IPv4 address {address:ip}
      suspected: true
      summary: two nodes detected the same address, {address}, so it is that of the wrong interface

- code: vxlan-checksum-offload
  sees: "`UDP: bad checksum. From ... to ...:8472` in the kernel's log, and Services that time out across nodes"
  cause: checksum offload on the tunnel, together with NAT, leaves the outer packet's checksum wrong
  summary: VXLAN packets[[ from {source}]] arrive with a bad checksum
  fix: on each node, run `ethtool -K TUNNEL tx-checksum-ip-generic off`, where the tunnel is flannel.1, vxlan.calico or the like
  explains: [service-proxy-missing]
  details: |
    From {source:ip}:
  signs:
    - text: |
        bad checksum. From ... to {target:ip}:(8472|4789)
        (.8472|.4789|.otv|.vxlan): [bad udp cksum

- code: host-network-manager-removes-rules
  sees: no error, but a rule that the plugin logged is missing from `ip rule`
  cause: systemd-networkd deletes rules and routes that it did not make, whenever it reconfigures a link
  summary: the host's network manager is deleting the pods' routing rules
  fix: set `ManageForeignRoutingPolicyRules=no` and `ManageForeignRoutes=no` in /etc/systemd/networkd.conf, restart systemd-networkd, and recreate the pods
  signs:
    - text: |
        (Removing|Dropping) (foreign |)routing policy rule
        systemd-networkd[...]: ...Removing (foreign route|rule)
    - text: |
        Added (toContainer|fromContainer|to-container|from-container) rule (for|from|to) {address:ip}
        (Added|Adding|Installed) (ip |routing |)rule (for|from|to|from all to) {address:ip}
        Successfully setup (toContainer|fromContainer) rule, containerAddr={address:ip}
      missing-from: rule-listing
      unless: [rule-deleted]
      summary: the plugin added a routing rule for {address}, which the host no longer has

- code: stale-udp-conntrack
  sees: an `[UNREPLIED]` UDP entry in `conntrack -L` whose reply source is not an endpoint of the Service
  cause: the entry dates from before the endpoints changed, and a client that keeps sending keeps it alive
  summary: a conntrack entry sends the UDP flow for {service|a Service} to {address}, which is not one of its endpoints
  fix: on the client's node, run `conntrack -D -p udp --orig-dst {service}`
  check: kubectl get endpoints -A | grep -F {address}
  suspects: one-way traffic such as statsd, which is never answered; the address is then an endpoint
  signs:
    - text: |
        dst={service:ip} sport={from:number} dport={port:number} (packets={packets:number} bytes={bytes:number} |)[UNREPLIED] src={address:ip}
      without: |
        (SYN_SENT|have been deleted)
      missing-from: endpoint-listing
    - text: |
        dst={service:ip} sport={from:number} dport={port:number} (packets={packets:number} bytes={bytes:number} |)[UNREPLIED] src={address:ip}
      without: |
        (SYN_SENT|have been deleted)
      unless: [endpoint-listing]
      suspected: true
      summary: a UDP flow for {service} goes unanswered to {address}, which may no longer be an endpoint

- code: dns-forward-loop
  sees: "`plugin/loop: Loop ... detected`, and CoreDNS in `CrashLoopBackOff`"
  cause: the node's resolv.conf names a loopback resolver, which inside CoreDNS's pod is CoreDNS itself
  summary: CoreDNS forwards queries to itself
  fix: set the kubelet's `resolvConf` to the real upstream list (with systemd-resolved, /run/systemd/resolve/resolv.conf), and recreate CoreDNS's pods
  signs:
    - text: |
        plugin/loop: ...(loop detected|detected for zone|more than twice)
        Loop \(...\) detected for zone
        Forwarding loop detected in

- code: dns-search-domain-captures-names
  sees: "`Can't find NAME.SEARCH-DOMAIN: No answer`, or outside names that resolve to one wrong address"
  cause: a search domain inherited from the node answers for every name, and `ndots:5` tries it first
  summary: a search domain answered for {name}, so the name itself was never asked for
  fix: take the domain out of the node's resolv.conf, remove its wildcard record, or lower `ndots` in the pod's `dnsConfig`
  check: nslookup no-such-name.SEARCH-DOMAIN
  suspects: a name that really has no address record
  signs:
    - text: |
        Can't find {name}: No answer
      without: |
        cluster.local: No answer
      under: search-list
    - text: |
        Name: {name} Address
        PING {name} \(...(bytes of data|data bytes)
      with: |
        (Name:|PING) {host}.(com|org|net|io|dev|local).{domain}( Address|\()
      without: |
        cluster.local( Address|\()
      under: search-list
    - text: |
        Can't find {name}: No answer
      with: |
        find {host}.(com|org|net|io|dev|local).{domain}: No answer
      without: |
        cluster.local: No answer
      suspected: true

- code: service-address-not-routed
  sees: "`dial tcp 10.96.0.1:443: connect: no route to host`, under a third-party network"
  cause: that network gives pods no path to the Service range
  summary: the pod network seems to have no path to the API server's Service address, {address}
  fix: repair or update the network's agent on that node, and check that it was given the cluster's Service range
  check: kubectl exec POD -- nc -zv -w3 API-SERVER-ADDRESS 6443
  suspects: the host's firewall (host-firewall-rejects-pod-traffic), if the API server's own address is refused too
  until: [api-reached]
  signs:
    - text: |
        {address:first-ip}(]|):443: (connect|getsockopt): no route to host
      without: &pull |
        (failed to pull|/v2/|/192.168.0.1:|/192.168.1.1:)
      given: [other-network]
      unless: [firewall]
      suspected: true
    - text: |
        {address:first-ip}(]|):443: (connect|getsockopt): network is unreachable
      without: *pull
      suspected: true

- code: host-firewall-rejects-pod-traffic
  sees: "`dial tcp 10.96.0.1:443: connect: no route to host`, from a pod"
  cause: the host's firewall, often firewalld, rejects forwarded packets with "host prohibited"
  summary: pods' connections[[ to {address}]] are rejected, as a host firewall does with forwarded traffic
  fix: allow the pod and Service ranges on each node, as with `firewall-cmd --permanent --zone=trusted --add-source=RANGE && firewall-cmd --reload`
  check: sudo sh -c 'nft list ruleset; iptables-save' | grep -iE 'reject|prohibited'
  suspects: a pod network with no path to the Service range (service-address-not-routed), or an API server that is down
  until: [api-reached]
  signs:
    - text: |
        {address:first-ip}(]|):443: (connect|getsockopt): no route to host
        ({address:first-ip}|kubernetes.default{domain}) port 443...(No route to host|Host is unreachable)
        host='{address:first-ip}', port=443...No route to host
        read udp {source:ip}:...{address:ip}:53: (read|recvfrom): no route to host
      without: *pull
      suspected: true
      confirmed-by: [rejection-logged]
    - text: |
        (no route to host|Host is unreachable)
      given: [firewall]
      suspected: true
      confirmed-by: [rejection-logged]

- code: service-proxy-missing
  sees: "`dial tcp 10.96.0.1:443: i/o timeout`, and no kube-proxy pod"
  cause: kube-proxy was turned off or never installed, and nothing has taken its place
  summary: the API server's Service address, {address}, does not answer, and perhaps nothing translates it
  fix: turn on kube-proxy, or the network's replacement for it, which must be given the API server's real address
  check: kubectl get pods -A -o wide | grep -E 'kube-proxy|cilium|kube-router'
  suspects: a firewall that drops pod traffic (host-firewall-rejects-pod-traffic), or an API server that is down or advertises the wrong address (wrong-node-interface)
  explains: [leftover-cni-config]
  until: [api-reached]
  signs:
    # Pods that start just before kube-proxy say this too.
    - text: &silence |
        {address:first-ip}(]|):443: (i/o timeout|connect: connection timed out|getsockopt: connection timed out)
        ([|){address:first-ip}(]|):443/...(Client.Timeout exceeded while awaiting headers|dial tcp: i/o timeout)
        {address:first-ip} port 443...timed out
        host='{address:first-ip}', port=443...(timed out|ConnectTimeout)
        Connection to {address:first-ip} timed out
        https://([|){address:first-ip}(]|):443/(api|version)...": context deadline exceeded
      without: *pull
      unless: [pods-ready]
      suspected: true
    - text: *silence
      without: *pull
      given: [pods-stuck]
      suspected: true
    # A proxy with no endpoint rejects, and so does a router that gets what nothing translated.
    - text: |
        dial tcp ([|){address:first-ip}(]|):443: connect: connection refused
      without: |
        (failed to pull|/v2/|127.0.0.1:443|::1]:443)
      unless: [pods-ready]
      last-resort: true
      suspected: true
