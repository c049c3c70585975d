# What Kubernetes' TLS bootstrap needs: a token may ask for a node's certificate, and a node for its own next one.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "berth:bootstrap"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-bootstrapper"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:bootstrappers"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "berth:approve-new-nodes"}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:certificates.k8s.io:certificatesigningrequests:nodeclient
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:bootstrappers"}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "berth:approve-renewals"}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:certificates.k8s.io:certificatesigningrequests:selfnodeclient
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}]
---
# Anyone may read the cluster's CA certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "berth:cluster-info", namespace: kube-public}
rules: [{apiGroups: [""], resources: [configmaps], resourceNames: [cluster-info], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "berth:cluster-info", namespace: kube-public}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "berth:cluster-info"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:anonymous"}]
---
# Machines read the settings that `berth init` made.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: "berth:settings", namespace: kube-system}
rules: [{apiGroups: [""], resources: [configmaps], resourceNames: [berth-cluster], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: "berth:settings", namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "berth:settings"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:bootstrappers"}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# These labels decide which tenants' pods and Secrets a node is given.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: berth-pools}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}]
  matchConditions: [{name: by-a-node, expression: "'system:nodes' in request.userInfo.groups"}]
  variables:
    - {name: before, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: after, expression: "object.metadata.?labels.orValue({})"}
  validations:
    - message: only an administrator may change a node's pool or tenants
      expression: >-
        [variables.before, variables.after].all(labels, labels.all(key,
          !(key == 'berth/pool' || key.startsWith('tenant.berth/')) ||
          key in variables.before && key in variables.after && variables.before[key] == variables.after[key]))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: berth-pools}
spec: {policyName: berth-pools, validationActions: [Deny]}
