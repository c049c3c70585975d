# Everyday mistakes in images, references and configs. berth words these faults itself, and the
# signs here are the stock node's words for them.

- code: invalid-image-name
  sees: "`InvalidImageName`, or `invalid reference format`"
  cause: the name has a capital, a space, a scheme, or a template that was not filled in
  summary: the image's name is malformed
  fix: "{fix|write it as REGISTRY/PATH:TAG, in lower case}"
  details: &fix |
    Fix: {fix:text}
  signs:
    - text: |
        (Failed to apply default image tag|couldn't parse image (name|reference))

- code: registry-untrusted
  sees: "`Failed to pull image ... x509: certificate signed by unknown authority`"
  cause: the registry, or a proxy before it, has a private certificate or speaks plain HTTP
  summary: the node does not trust the registry[[ of {image}]]
  fix: "{fix|give the runtime the registry's CA certificate, or mark the registry as plain HTTP}"
  until: &pulled [pulled]
  details: &image |
    pull image "{image:image}": (rpc|failed|error|init|read|pull|writ)
    Fix: {fix:text}
  signs:
    - text: |
        Failed to pull image ...(x509: |server gave HTTP response to HTTPS client)
      without: &other-cause |
        (sandbox image|/pause:|no match for platform|short name|short-name)

- code: registry-denied
  sees: "`Failed to pull image ... pull access denied`, or `401 Unauthorized`"
  cause: the pod has no credentials for the registry, or the repository does not exist, which some registries hide
  summary: the registry refuses to serve {image|the image}
  fix: "{fix|check the image's name, and give the pod an `imagePullSecrets` entry that may pull it}"
  until: *pulled
  details: *image
  signs:
    - text: |
        Failed to pull image ...(access denied|unauthorized|403 Forbidden|no basic auth credentials|access to the resource is denied|authentication required)
      without: *other-cause

- code: image-not-found
  sees: "`Failed to pull image ... not found`, `manifest unknown`, or `ErrImageNeverPull`"
  cause: the name or the tag is wrong, or the image was never pushed
  summary: the image[[ {image}]] is not to be had
  fix: "{fix|check the name and the tag, and push the image or load it onto the node}"
  until: *pulled
  details: *image
  signs:
    - text: |
        Failed to pull image ...(: not found|manifest unknown|name unknown|404 Not Found)
      without: |
        (sandbox image|/pause:|no match for platform|content digest|parent snapshot|missing parent)
    - text: |
        image "{image:image}" is not present with pull policy of Never

- code: registry-unreachable
  sees: "`Failed to pull image ... dial tcp`, `no such host`, or `toomanyrequests`"
  cause: the node cannot resolve or reach the registry, or the registry limits its pulls
  summary: the node cannot get {image|the image} from its registry
  fix: "{fix|check the registry's name, and the node's DNS, proxy and firewall; if pulls are limited, log in or use a mirror}"
  until: *pulled
  details: *image
  signs:
    - text: |
        Failed to pull image ...(dial tcp|no such host|TLS handshake timeout|Client.Timeout|too many requests|connection reset)
      without: *other-cause

- code: config-missing
  sees: '`configmap "NAME" not found`, `secret "NAME" not found`, or `couldn''t find key`'
  cause: the pod names a ConfigMap or a Secret, or a key of one, that its namespace does not have
  summary: a ConfigMap or Secret that the pod needs[[, {name},]] is missing or lacks a key
  fix: "{fix|create it in the pod's namespace, correct its name, or mark it optional}"
  until: [started]
  details: *fix
  signs:
    - text: |
        (configmap|secret) "{name}" not found
      with: |
        (MountVolume.SetUp failed|CreateContainerConfigError|Error: configmap|Error: secret)
      without: |
        kube-root-ca.crt
      summary: the ConfigMap or Secret {name}, which the pod needs, does not exist
    - text: |
        couldn't find key {key} in (ConfigMap|Secret) {name}
      summary: "{name} has no key {key}, which the pod needs"
    - text: |
        references non-existent (config|secret) key

- code: user-unusable
  sees: "`container has runAsNonRoot and image will run as root`"
  cause: the pod forbids root, and neither it nor the image names another user
  summary: the container's user is unknown to its image, or is root against runAsNonRoot
  fix: "{fix|set `securityContext.runAsUser` to an id above 0}"
  until: [started]
  details: *fix
  signs:
    - text: |
        has runAsNonRoot and image will run as root
        runAsUser breaks non-root policy

- code: command-not-found
  sees: "`executable file not found in $PATH`, or `stat /PATH: no such file or directory`, as a container starts"
  cause: the container's command is not in its image, or is a whole command line in one string
  summary: the command[[ {command}]] is not in the image
  fix: "{fix|correct the container's `command`, with one word to an item, or use an image that has it}"
  details: *fix
  signs:
    - text: |
        exec: "{command}": (executable file not found|stat ...: no such file or directory)
        executable file `{command}` not found in $PATH
      with: |
        (runtime create failed|runc create failed|container create failed|start container process|starting container process)
      without: |
        (runtime exec failed|exec failed|probe errored|probe failed)

- code: storage-limit-exceeded
  sees: "`Evicted`, with `Usage of EmptyDir volume ... exceeds the limit` or `exceeded its local ephemeral storage limit`"
  cause: the pod wrote more than its own limit allows, to an emptyDir, its root or its log
  summary: a pod was evicted for passing its own limit on storage
  fix: raise the volume's `sizeLimit` or the container's `ephemeral-storage` limit, or make it write less
  signs:
    - text: |
        Usage of EmptyDir volume ... exceeds the limit
        ephemeral local storage usage exceeds the total limit of containers
        exceeded its local ephemeral storage limit

- code: cni-config-invalid
  sees: "`incompatible CNI versions`, or `failed to load CNI config list file`"
  cause: the first file in /etc/cni/net.d is damaged, or is for a newer specification than its plugins know
  summary: the node's CNI config cannot be used
  fix: "{fix|correct the first file in /etc/cni/net.d; for a version, lower its `cniVersion` or upgrade the plugins}"
  explains: [cni-config-missing]
  until: [sandbox-made]
  details: *fix
  signs:
    - text: |
        incompatible CNI versions; config is
        (plugin type=|network for sandbox)...invalid version "": the version is empty
    # An installer is often caught in the middle of writing its file.
    - text: |
        runtime network not ready...failed to load CNI config (list |)file
      unless: [node-ready, pods-ready, nodes-ready]

- code: cni-config-missing
  sees: "`cni plugin not initialized`, and a node that stays NotReady"
  cause: no network add-on is installed, or its agent has not written its config on this node
  summary: no pod network is installed on the node
  fix: "{fix|install a network add-on; if there is one, read the log of its pod on that node}"
  until: [node-ready, started]
  details: *fix
  signs:
    # Every new node says this for a moment, and beside another fault it is a consequence.
    - text: |
        runtime network not ready...(cni plugin not initialized|cni config uninitialized|No CNI configuration file)
      unless: [pods-ready, nodes-ready]
      last-resort: true
