# A template gets fewer defaults than a pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  selector:
    matchLabels:
      app: web
  template:
    metadata:
      creationTimestamp: null
      labels:
        app: web
      annotations:
        example.com/note: café
    spec:
      hostNetwork: true
      containers:
        - name: web
          image: nginx
          command: ["sh", "-c"]
          args:
            - |
              echo "hello"
              sleep 10
          ports:
            - containerPort: 80
          resources:
            limits:
              memory: 64Mi
