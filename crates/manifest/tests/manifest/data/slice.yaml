apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: database
  labels: {kubernetes.io/service-name: database}
addressType: IPv4
ports:
  - port: 5432
endpoints:
  - addresses: [192.0.2.7]
    conditions: {ready: true}
