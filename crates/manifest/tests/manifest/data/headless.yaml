apiVersion: v1
kind: Service
metadata:
  name: database
spec:
  clusterIP: None
