# berth's own messages, by code. One counts only beside an `Evidence:` or a `Fix:`, since other
# programs use the same words. Any code is also known by its CamelCase form in a pod's status.

address-range-collides: |
  range is free
  the range {range:range} is in use
address-range-full: |
  the node has no free pod address
  there is no address for node
api-forbidden: |
  use the kubeconfig of system:node:
cgroup-unusable: |
  cannot create (berth's|the pod's|the pods') cgroup
  this host has no {controller} cgroup
cluster-exists: |
  a cluster named {name} already exists
cluster-not-found: |
  there is no cluster named
command-not-found: |
  (executable file not found in $PATH. Evidence|no such file or directory in the container|the image has no entrypoint and no cmd)
config-missing: |
  create it in the namespace {namespace}, or mark it optional
control-plane-missing: |
  (berth has no pinned control plane|the control plane's folder lacks programs)
image-corrupt: |
  push or save the image again from a good copy
image-not-found: |
  (add it with berth image import|bring a local image in with|see what it has with `berth image list`)
image-too-large: |
  and rebuild it within the limit
invalid-image-name: |
  is not an image name
keeper-unreachable: |
  cannot reach the process that keeps containers
kernel-feature-missing: |
  (or boot a kernel that has them|this kernel has no overlay filesystem|cannot use the overlay filesystem)
network-setup-failed: |
  whether another program changes berth's links
overlay-unsupported-on-data-dir: |
  set BERTH_STATE_DIR to a folder on ext4
registry-denied: |
  wants credentials for
registry-unreachable: |
  (is limiting pulls|check that the registry, and any proxy before it, is healthy)
registry-untrusted: |
  the certificate of {host:image} is not trusted
state-unusable: |
  (another berth node is using|set BERTH_STATE_DIR to a folder on a writable disk)
unsupported-pod-field: |
  berth cannot honour spec.
user-unusable: |
  (set securityContext.runAsUser to an id above 0|the image's USER names)
volume-setup-failed: |
  hostPath type check failed
