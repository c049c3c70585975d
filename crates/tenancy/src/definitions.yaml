apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tenants.tenancy.berth
spec:
  group: tenancy.berth
  scope: Cluster
  names: {kind: Tenant, singular: tenant, plural: tenants}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Status, type: string, jsonPath: .status.phase}
        - {name: Nodes, type: integer, jsonPath: .status.nodes}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          type: object
          description: A control plane and a VPC, on nodes that it shares with other tenants.
          properties:
            metadata:
              type: object
              properties:
                name: {type: string, maxLength: 40, pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"}
            spec:
              type: object
              default: {}
              properties:
                pools:
                  description: The pools whose nodes serve the tenant. With none, all nodes do.
                  type: array
                  items: {type: string}
                quota:
                  description: The most that the tenant may have of each node.
                  type: object
                  properties:
                    cpu: {x-kubernetes-int-or-string: true}
                    memory: {x-kubernetes-int-or-string: true}
                    pods: {x-kubernetes-int-or-string: true}
                vpc:
                  description: What pods may call the VPC, besides the tenant's name.
                  type: string
                podRange:
                  description: The pods' addresses, a /24 for each node.
                  type: string
                  format: cidr
                  default: 10.244.0.0/16
                  x-kubernetes-validations: [{rule: self == oldSelf, message: it cannot change}]
                serviceRange:
                  description: The Services' addresses.
                  type: string
                  format: cidr
                  default: 10.96.0.0/16
                  x-kubernetes-validations: [{rule: self == oldSelf, message: it cannot change}]
                subnets:
                  description: Ranges that a pod may ask for by name, on any node.
                  type: array
                  maxItems: 64
                  items:
                    type: object
                    required: [name, range]
                    properties:
                      name: {type: string, minLength: 1, maxLength: 63}
                      range: {type: string, format: cidr}
                ports:
                  description: The nodes' ports that the tenant may take. With none, 1024-65535.
                  type: array
                  items: {x-kubernetes-int-or-string: true}
                egress:
                  description: Private networks that the tenant's pods may reach.
                  type: array
                  maxItems: 64
                  items: {type: string, format: cidr}
                external:
                  description: >-
                    The control plane runs elsewhere, and the Secret berth-tenants/tenant-NAME has
                    an administrator's kubeconfig for it.
                  type: boolean
                  default: false
                  x-kubernetes-validations: [{rule: self == oldSelf, message: it cannot change}]
            status:
              type: object
              properties:
                phase: {type: string, enum: [Pending, Ready, Failed, Deleting]}
                message: {type: string}
                observedGeneration: {type: integer}
                id: {type: integer, minimum: 1, maximum: 1000}
                server: {type: string}
                nodes: {type: integer}
---
apiVersion: v1
kind: Namespace
metadata:
  name: berth-tenants
