apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: berth-system-tenant
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [tenancy.berth]
        apiVersions: ["*"]
        operations: [DELETE]
        resources: [tenants]
  validations:
    - expression: oldObject.metadata.name != 'system'
      message: the tenant system owns the nodes, and cannot be deleted
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: berth-system-tenant
spec:
  policyName: berth-system-tenant
  validationActions: [Deny]
---
apiVersion: tenancy.berth/v1
kind: Tenant
metadata:
  name: system
spec:
  podRange: ${POD_RANGE}
  serviceRange: ${SERVICE_RANGE}
