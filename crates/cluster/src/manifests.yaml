# A node's own identity may read only its own Node and Pods. berth's nodes also route pod traffic,
# serve Services and enforce NetworkPolicies, so they need a read-only view of the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth:network
rules:
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies, servicecidrs]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth:network
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: berth:network
subjects:
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: system:nodes
---
# A pod of this class is a virtual machine. The overhead is QEMU's own memory, beside the guest's.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: vm
handler: vm
overhead:
  podFixed:
    memory: 256Mi
