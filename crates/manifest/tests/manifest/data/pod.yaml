# Reaches every default of a pod, and spells quantities in many ways.
apiVersion: v1
kind: Pod
metadata:
  name: rich
  creationTimestamp: null
  labels: {app: rich, empty: null}
spec:
  serviceAccount: default
  automountServiceAccountToken: no
  hostNetwork: yes
  dnsPolicy: ""
  terminationGracePeriodSeconds: -3
  initContainers:
    - name: prepare
      image: registry.example:5000/tools
      resources:
        limits: {cpu: 0.5, memory: 1.5Gi, ephemeral-storage: 12e6}
    - name: sidecar
      image: tools@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
      restartPolicy: Always
      resources:
        requests: {cpu: 0.0001, memory: 0.5Ki, ephemeral-storage: 1.1Ki}
  containers:
    - &web
      name: web
      image: nginx:1.27
      args: []
      ports:
        - {name: http, containerPort: 80}
        - {containerPort: 53, protocol: UDP}
      env:
        - {name: EMPTY, value: ""}
        - {name: DAY, value: 2025-01-31}
        - name: POD
          valueFrom: {fieldRef: {fieldPath: metadata.name}}
        - name: CPU
          valueFrom: {resourceFieldRef: {resource: limits.cpu}}
      resources:
        limits: {cpu: 2000m, memory: 1024Mi, ephemeral-storage: 1500000}
        requests: {cpu: 1}
      livenessProbe: {httpGet: {port: http}, timeoutSeconds: 0}
      readinessProbe: {grpc: {port: 9000}, periodSeconds: 2}
      lifecycle:
        preStop: {httpGet: {port: 80}}
      volumeMounts:
        - {name: scratch, mountPath: /scratch}
    - <<: *web
      name: latest
      image: nginx:latest
      ports: null
      resources:
        requests: {cpu: "1e-2", memory: "10E2", ephemeral-storage: 1000Ki}
  volumes:
    - name: scratch
    - name: memory
      emptyDir: {medium: Memory, sizeLimit: 2048Ki}
    - name: config
      configMap: {name: settings, defaultMode: 0640}
    - name: secret
      secret: {secretName: login, items: [{key: user, path: a/user, mode: 0o400}]}
    - name: host
      hostPath: {path: /srv}
    - name: labels
      downwardAPI:
        items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]
    - name: token
      projected:
        sources: [{serviceAccountToken: {path: token}}]
status: {}
