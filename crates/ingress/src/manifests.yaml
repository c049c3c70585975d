# berth's default Ingress. Nothing runs, and no port of a node is taken, until
# `berth controller --ingress` sees an Ingress of this class.
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata:
  name: berth
  annotations:
    ingressclass.kubernetes.io/is-default-class: "true"
spec:
  controller: berth/ingress
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth-ingress
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth:ingress
rules:
  - apiGroups: [networking.k8s.io]
    resources: [ingressclasses, ingresses]
    verbs: [list, watch]
  # An Ingress may name any Secret of its namespace. The proxy asks only for those that are named.
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth:ingress
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "berth:ingress"}
subjects:
  - {kind: ServiceAccount, name: berth-ingress, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth:controller:ingress
rules:
  - apiGroups: [networking.k8s.io]
    resources: [ingressclasses, ingresses]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses/status]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth:controller:ingress
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "berth:controller:ingress"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "berth:controller"}
---
# The controller may scale the proxy but not edit it, and so cannot borrow its right to Secrets.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: berth:controller:ingress
  namespace: kube-system
rules:
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [berth-ingress]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments/scale]
    resourceNames: [berth-ingress]
    verbs: [patch]
  - apiGroups: [""]
    resources: [services]
    resourceNames: [berth-ingress]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth:controller:ingress
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "berth:controller:ingress"}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "berth:controller"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-ingress
  namespace: kube-system
spec:
  replicas: 0
  selector:
    matchLabels: {app.kubernetes.io/name: berth-ingress}
  template:
    metadata:
      labels: {app.kubernetes.io/name: berth-ingress}
    spec:
      serviceAccountName: berth-ingress
      priorityClassName: system-cluster-critical
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: proxy
          image: localhost/berth/probe
          imagePullPolicy: Never
          command: [/berth, ingress]
          ports:
            - {name: http, containerPort: 8080}
            - {name: https, containerPort: 8443}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # It listens once it knows every route.
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 1
            failureThreshold: 300
          # It takes new connections until every node has heard that it is leaving.
          lifecycle:
            preStop:
              sleep: {seconds: 2}
---
# Its type is the controller's to set.
apiVersion: v1
kind: Service
metadata:
  name: berth-ingress
  namespace: kube-system
spec:
  selector: {app.kubernetes.io/name: berth-ingress}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: https, port: 443, targetPort: https}
