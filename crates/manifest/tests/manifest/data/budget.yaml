# A pod with limits of its own takes its requests from its containers.
apiVersion: v1
kind: Pod
metadata: {name: budget}
spec:
  serviceAccountName: default
  automountServiceAccountToken: false
  resources:
    limits: {cpu: 4, memory: 1Gi}
  initContainers:
    - {name: sidecar, image: a, restartPolicy: Always, resources: {requests: {cpu: 250m}}}
    - {name: prepare, image: a, resources: {limits: {cpu: 2}}}
  containers:
    - {name: app, image: a, resources: {requests: {cpu: 1}}}
