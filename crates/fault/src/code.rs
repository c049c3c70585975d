//! The catalogue of fault codes. Users match on these, so a code is never renamed or reused.

use serde::{Deserialize, Serialize};

macro_rules! catalogue {
    ($(#[doc = $meaning:literal] $code:ident,)*) => {
        /// The kind of a [`Fault`](crate::Fault).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Code {
            $(#[doc = $meaning] $code,)*
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$code,)*];

            /// The code in CamelCase, as Kubernetes writes a reason.
            pub fn reason(self) -> &'static str {
                match self {
                    $(Self::$code => stringify!($code),)*
                }
            }

            /// What the code stands for, in one sentence.
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$code => $meaning.trim_ascii(),)*
                }
            }
        }
    };
}

catalogue! {
    // The host
    /// berth needs root.
    NotRoot,
    /// The state folder cannot be read or written.
    StateUnusable,
    /// The kernel lacks a feature that berth needs.
    KernelFeatureMissing,
    /// berth cannot create or use its cgroups.
    CgroupUnusable,
    /// The state folder's filesystem cannot back an overlay.
    OverlayUnsupportedOnDataDir,

    // Images
    /// The image reference is malformed.
    InvalidImageName,
    /// The registry or the store has no such image.
    ImageNotFound,
    /// The registry refused the credentials, or wants some.
    RegistryDenied,
    /// The registry cannot be reached, or keeps failing.
    RegistryUnreachable,
    /// The registry's certificate is not trusted.
    RegistryUntrusted,
    /// A registry setting or a Docker config cannot be read.
    RegistryConfigInvalid,
    /// A layer, manifest or archive is damaged, or does not match its digest.
    ImageCorrupt,
    /// An image is past a stated limit.
    ImageTooLarge,
    /// The image is for another CPU.
    WrongArchitectureImage,

    // The pod network
    /// The Node has no pod range.
    NodeHasNoPodCidr,
    /// Every address of the pod range is in use.
    AddressRangeFull,
    /// A range overlaps a route that the host already has.
    AddressRangeCollides,
    /// The host's own firewall drops the pods' traffic.
    HostFirewallRejectsPodTraffic,
    /// The kernel refused a change to links, routes or rules.
    NetworkSetupFailed,

    // Pods and containers
    /// The pod uses a field that berth cannot honour.
    UnsupportedPodField,
    /// An object of that name already exists, or no longer does.
    ObjectConflict,
    /// The node daemon cannot be started or reached.
    NodeUnreachable,
    /// A file in the node's folder of static pods cannot be used.
    StaticPodInvalid,
    /// A ConfigMap or Secret that the pod needs, or a key of it, is missing.
    ConfigMissing,
    /// A volume cannot be prepared.
    VolumeSetupFailed,
    /// The pod's namespaces or files cannot be prepared.
    SandboxSetupFailed,
    /// The container has no command, or its command is not in the image.
    CommandNotFound,
    /// The command exists, but its ELF interpreter or `#!` program does not.
    MissingLoader,
    /// The container's user is unknown to the image, or is root against `runAsNonRoot`.
    UserUnusable,
    /// `runAsNonRoot` is set, but the image names its user instead of numbering it.
    NonNumericUserWithRunAsNonRoot,
    /// A memory limit is too small to run anything, usually `m` written for `Mi`.
    MemoryLimitInMillibytes,
    /// The container's process cannot be set up or started.
    LaunchFailed,
    /// A seccomp or AppArmor profile is missing, or cannot be enforced.
    SecurityProfileUnusable,
    /// The pod's RuntimeClass, or the program that it selects, is missing.
    RuntimeMissing,
    /// The keeper cannot be started or reached.
    KeeperUnreachable,

    // Virtual machines
    /// QEMU or its firmware is not installed.
    QemuMissing,
    /// QEMU is installed, and cannot run or cannot start the machine.
    QemuUnusable,
    /// An annotation or a field of a VM pod cannot be honoured.
    VmSettingInvalid,
    /// The pod's memory cannot hold a guest.
    VmMemoryTooSmall,
    /// A VM's disk is corrupt, is of an unknown format, or names another file.
    VmDiskUnusable,
    /// A VM's disk cannot be downloaded.
    VmDiskUnreachable,
    /// A VM's disk is for another CPU.
    WrongArchitectureDisk,
    /// A VM cannot be rebooted, paused, stopped, saved or restored as asked.
    VmActionFailed,
    /// A guest has panicked, or resets over and over.
    VmGuestCrashed,

    // Clusters
    /// The API server cannot be reached.
    ApiUnreachable,
    /// The node's identity lacks a right that it needs.
    ApiForbidden,
    /// The control plane's programs cannot be found, downloaded or verified.
    ControlPlaneMissing,
    /// A part of a cluster did not start.
    ClusterStartFailed,
    /// The controller cannot use its certificates or its port.
    ControllerStartFailed,
    /// A cluster of that name already exists.
    ClusterExists,
    /// No cluster or node has that name.
    ClusterNotFound,
    /// A node's pods could not all be evicted.
    NodeNotDrained,
    /// A kubeconfig cannot be edited without losing some of it.
    KubeconfigUnusable,

    // Machines
    /// The token is wrong, or has expired.
    TokenRefused,
    /// The server's authority is not the one that was pinned.
    AuthorityMismatch,
    /// A node's certificate cannot be obtained or renewed.
    CertificateNotIssued,
    /// The machine's clock is wrong.
    ClockSkewed,
    /// Settings contradict each other, the host or the cluster.
    SettingsConflict,
    /// The machine is in no cluster, in another, or not in the role that is needed.
    MachineNotJoined,
    /// etcd does not answer, or refuses a change of its members.
    EtcdUnavailable,
    /// The machine is shutting down, and starts no more pods.
    NodeShuttingDown,
    /// A snapshot or an archive cannot be written or read.
    ArchiveUnusable,

    // Load balancers and Ingresses
    /// Another LoadBalancer Service, or the kubelet API, has that port on the nodes.
    LoadBalancerPortTaken,
    /// The Service asks for an address family that berth does not serve.
    AddressFamilyUnsupported,
    /// An Ingress names a Service or a port that does not exist.
    IngressBackendMissing,
    /// An Ingress's TLS Secret is missing, or holds no usable certificate and key.
    IngressCertificateUnusable,
    /// The Ingress proxy cannot start, or has no address.
    IngressUnavailable,

    // What `berth check` finds
    /// One of the check's own pods did not run.
    CheckPodFailed,
    /// Packets do not get from one pod or node to another.
    PacketsDropped,
    /// Small packets get through, and those of the pod's full MTU do not.
    LargePacketsDropped,
    /// The cluster's DNS server does not answer, or answers wrongly.
    ClusterDnsBroken,
    /// A NetworkPolicy blocks what it allows, or lets through what it denies.
    PolicyMisapplied,

    // Programs
    /// The program lacks execute permission, is not a file, or is on a `noexec` mount.
    ProgramNotExecutable,
    /// The program is empty, cut short, or in no format that Linux runs.
    ProgramMalformed,
    /// A shared library that the program needs is absent.
    MissingLibrary,
    /// The program was built against a newer C or C++ library than is installed.
    LibcTooOld,
    /// A program that berth runs on the node, such as runc or QEMU, cannot run there.
    HelperUnusable,

    // Network plugins
    /// No CNI config is installed on the node.
    CniConfigMissing,
    /// A CNI config cannot be read, or its plugin rejects it.
    CniConfigInvalid,
    /// A plugin reported an error of its own.
    CniPluginFailed,
    /// A call to a plugin does not end.
    CniPluginHangs,
    /// A NetworkPolicy selects the pod, and its network is not known to enforce policies.
    NetworkPolicyNotEnforced,
    /// The plugin is not in any folder that the runtime searches.
    CniPluginNotInBinDir,
    /// The plugin exists, but its ELF interpreter does not.
    CniBinaryMissingLoader,
    /// The plugin is for another CPU.
    WrongArchitecturePlugin,
    /// A plugin cannot be replaced because a call to it is still running.
    CniBinaryOverwrittenWhileRunning,
    /// The plugin printed something other than one JSON document.
    CniOutputMalformed,
    /// The cached result of a plugin call is empty or cut short.
    CniCacheFileEmpty,
    /// The plugin was asked to add a pod that it had already added.
    CniRepeatedAdd,
    /// The API server no longer accepts the plugin's token.
    CniTokenExpired,
    /// Pods start faster than the network's agent accepts them.
    CniAgentRateLimited,
    /// The network's agent may not change links, routes or rules.
    CniAgentLacksPrivilege,
    /// The node is configured for a network whose agent is not there.
    LeftoverCniConfig,
    /// The pod range is used up by leases that outlived their pods.
    IpamLeakedLeases,
    /// The cloud subnet has no whole prefix left to give the node.
    CloudSubnetNoFreePrefix,
    /// The pods' bridge holds an address from another range.
    BridgeHasWrongAddress,
    /// Calls to the API server are sent to an HTTP proxy.
    ProxyEnvCapturesClusterTraffic,
    /// The pod needs IP forwarding, and the plugin turned it off.
    PodIpForwardOff,

    // The network of any node
    /// The kernel module `br_netfilter` is not loaded.
    BrNetfilterNotLoaded,
    /// The kernel cannot make VXLAN links.
    VxlanModuleMissing,
    /// Checksum offload corrupts the tunnel's packets.
    VxlanChecksumOffload,
    /// Pods have an IPv6 range, but IPv6 is off on the host.
    Ipv6DisabledOnHost,
    /// The network's agent chose the wrong interface of the node.
    WrongNodeInterface,
    /// The iptables tools and the host use different backends.
    IptablesBackendMismatch,
    /// A nested node cannot write a setting of the whole kernel.
    HostSysctlReadOnlyWhenNested,
    /// The host's network manager deletes the pods' rules or routes.
    HostNetworkManagerRemovesRules,
    /// Something else holds a host port that the pod asks for.
    HostPortTaken,
    /// Nothing translates Service addresses.
    ServiceProxyMissing,
    /// The pod network has no path to the Service range.
    ServiceAddressNotRouted,
    /// An old conntrack entry sends a UDP flow past the Service's endpoints.
    StaleUdpConntrack,
    /// The cluster's DNS server forwards queries to itself.
    DnsForwardLoop,
    /// A search domain answers for names that are not its own.
    DnsSearchDomainCapturesNames,

    // Other container runtimes
    /// The runtime is down, or its socket is closed to this user.
    CriSocketUnreachable,
    /// The runtime does not serve the CRI, or not this version of it.
    CriPluginDisabled,
    /// The kubelet and the runtime manage cgroups in different ways.
    CgroupDriverMismatch,
    /// The OCI runtime rejects the version of the spec that it is given.
    OciRuntimeTooOld,
    /// An OCI runtime is reading the state that another one left.
    RuntimeSwappedOverOldState,
    /// The pause image was removed, and cannot be pulled again.
    SandboxImageGarbageCollected,
    /// The image store records layers that it no longer has.
    ImageStoreCorruptAfterPowerLoss,
    /// The image name has no registry, and several are configured.
    AmbiguousShortImageName,
    /// Creating a container takes so long that the retry collides with it.
    SlowDiskCreateTimeout,
    /// An AppArmor profile refuses the runtime's signals.
    ApparmorBlocksSignals,
    /// A program lost the file capability that lets it bind a low port.
    FileCapabilityLost,

    // Limits of the host
    /// The node's disk is fuller than the kubelet's threshold.
    DiskPressure,
    /// A user's allowance of inotify instances or watches is used up.
    InotifyLimitExhausted,
    /// A program sizes its tables from a limit of about a billion open files.
    NofileLimitHuge,
    /// The kernel's allowance for compiled BPF programs is used up.
    BpfJitMemoryExhausted,
    /// No node offers a KVM device.
    KvmDeviceUnavailable,

    // Mounts
    /// Mount propagation is asked of a host mount that is private.
    MountNotShared,
    /// The node lacks the mount helper for this kind of filesystem.
    MountHelperMissing,
    /// The file behind a subPath mount has been replaced.
    SubpathSourceReplaced,
    /// A network mount went stale, and cannot be cleaned up.
    StaleNetworkMount,
    /// The volume's CSI driver has not registered with the kubelet.
    CsiDriverNotRegistered,

    // Scheduling and virtual nodes
    /// No node meets the pod's needs.
    PodUnschedulable,
    /// A DaemonSet's pods land on a virtual node, and fail there in a loop.
    DaemonsetOnVirtualNode,
    /// The virtual node lacks a feature that the pod uses.
    ProviderLacksPodFeature,
    /// The provider cannot plug this kind of network port.
    ProviderNetworkUnsupported,
    /// A virtual node's cloud refuses its credentials.
    ProviderLoginFailed,
    /// A virtual node's cloud cannot be reached, keeps failing, or lacks the service.
    ProviderUnavailable,
    /// A virtual node's cloud refused a pod, failed to run it, or lost it.
    ProviderPodFailed,

    // Tenants
    /// The node refuses something that a tenant asked for.
    TenantRuleBroken,
    /// A tenant does not exist, or its control plane cannot be run or reached.
    TenantUnavailable,
    /// A pod's VPC, subnet, fixed address or bandwidth cannot be had.
    NetworkRequestInvalid,

    // The doctor
    /// A node is not Ready, or no longer reports.
    NodeUnavailable,
    /// A container was killed for using too much memory.
    ContainerOutOfMemory,
    /// A pod was evicted for writing more than its own limit allows.
    StorageLimitExceeded,
    /// A container fails its startup, readiness or liveness probe.
    ProbeFailing,
    /// A pod depends on a Service that has no ready endpoint.
    ServiceHasNoEndpoints,
    /// A deleted pod is kept by a finalizer.
    PodHeldByFinalizer,
    /// The host does not forward packets, so pods reach nothing beyond it.
    HostIpForwardOff,
    /// Something failed, and the doctor does not know why.
    Unknown,
}

impl Code {
    /// The code as users write it, such as `missing-loader`.
    pub fn name(self) -> String {
        let mut name = String::new();
        for letter in self.reason().chars() {
            if letter.is_ascii_uppercase() && !name.is_empty() {
                name.push('-');
            }
            name.push(letter.to_ascii_lowercase());
        }
        name
    }
}
