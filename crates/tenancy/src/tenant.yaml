# A node takes an address of a subnet by creating its IPAddress, which only one can do.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth:subnets
rules:
  - apiGroups: [networking.k8s.io]
    resources: [ipaddresses]
    verbs: [get, list, watch, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth:subnets
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "berth:subnets"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
