# A server, and a client that reaches it by the name of its Service. The image
# is built into berth, so this needs no registry:
#
#   sudo berth run -f examples/hello.yaml
apiVersion: v1
kind: Service
metadata:
  name: hello
spec:
  selector:
    app: hello
  ports:
    - port: 80
      targetPort: 8080
---
apiVersion: v1
kind: Pod
metadata:
  name: server
  labels:
    app: hello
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
      args: [dial, hello]
