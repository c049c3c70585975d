# Leads the API server to the controller for metrics.k8s.io. Each ${NAME} is filled in.
apiVersion: v1
kind: Service
metadata:
  name: berth-metrics
  namespace: kube-system
spec:
  clusterIP: None
  ports: [{name: https, port: 443}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: berth-metrics
  namespace: kube-system
  labels:
    kubernetes.io/service-name: berth-metrics
    endpointslice.kubernetes.io/managed-by: berth
addressType: IPv4
endpoints:
  - addresses: ["${ADDRESS}"]
    conditions: {ready: true}
ports:
  - name: https
    port: ${PORT}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata:
  name: v1beta1.metrics.k8s.io
spec:
  group: metrics.k8s.io
  version: v1beta1
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {name: berth-metrics, namespace: kube-system}
  caBundle: "${AUTHORITY}"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth:metrics-reader
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [metrics.k8s.io]
    resources: [nodes, pods]
    verbs: [get, list]
