# A server, and a client that reaches it. The image is built into berth, so this
# needs no registry:
#
#   sudo berth run -f examples/hello.yaml
#
# Under `berth run`, the pods of a namespace find each other by name.
apiVersion: v1
kind: Pod
metadata:
  name: server
spec:
  restartPolicy: Never
  containers:
    - name: server
      image: localhost/berth/probe
      args: [serve, --port=8080, --requests=1]
---
apiVersion: v1
kind: Pod
metadata:
  name: client
spec:
  restartPolicy: Never
  containers:
    - name: client
      image: localhost/berth/probe
      args: [dial, "server:8080"]
