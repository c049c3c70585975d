# Webhooks that have a URL count as `controlplane`, and everything else that a tenant can name as
# `cluster`.
apiVersion: apiserver.k8s.io/v1beta1
kind: EgressSelectorConfiguration
egressSelections:
  - name: cluster
    connection:
      proxyProtocol: HTTPConnect
      transport: {uds: {udsName: run/egress.sock}}
  - name: controlplane
    connection:
      proxyProtocol: HTTPConnect
      transport: {uds: {udsName: run/egress.sock}}
