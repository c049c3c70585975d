# The pod notes each step of its life in /var/witness of the guest, and takes its time to end.
apiVersion: v1
kind: Service
metadata: {name: witness}
spec:
  selector: {app: witness}
  ports: [{port: 80}]
---
apiVersion: v1
kind: Pod
metadata: {name: witness, labels: {app: witness}}
spec:
  volumes:
    - {name: notes, hostPath: {path: /var/witness, type: DirectoryOrCreate}}
    - {name: pages, emptyDir: {}}
  containers:
    - name: main
      image: localhost/busybox:test
      volumeMounts: [{name: notes, mountPath: /notes}, {name: pages, mountPath: /pages}]
      resources: {limits: {cpu: 500m, memory: 32Mi}}
      lifecycle: {preStop: {exec: {command: [sh, -c, "sleep 2; echo hook >>/notes/life"]}}}
      command:
        - sh
        - -c
        - |
          trap 'echo signal >>/notes/life; sleep 5; echo ended >>/notes/life; exit' TERM
          echo started | tee -a /notes/life /pages/index.html
          httpd -f -h /pages &
          wait
