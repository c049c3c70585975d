apiVersion: v1
kind: Secret
metadata: {name: login}
data:
  user: b2xk
  wrapped: |
    aHVudGVy
    Mg==
stringData:
  user: admin
