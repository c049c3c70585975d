# A node may read only the Secrets and ConfigMaps that a pod's spec names. A VM names those of its
# keys and user data in annotations, so each is added to the new pod as a volume that nothing mounts.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: berth-vm-sources
spec:
  matchConstraints:
    resourceRules:
      - { apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods] }
  matchConditions:
    - name: names-a-source
      expression: >-
        has(object.metadata.annotations) &&
        !("kubernetes.io/config.mirror" in object.metadata.annotations) &&
        ["VirtletSSHKeySource", "VirtletCloudInitUserDataSource", "berth/vm-key-pair"].exists(
          key, key in object.metadata.annotations)
  variables:
    - name: sources
      expression: >-
        [["VirtletSSHKeySource", "berth-ssh-keys", ""],
         ["VirtletCloudInitUserDataSource", "berth-user-data", ""],
         ["berth/vm-key-pair", "berth-key-pair", "secret/"]]
        .filter(source, source[0] in object.metadata.annotations &&
          !(has(object.spec.volumes) && object.spec.volumes.exists(it, it.name == source[1])))
        .map(source, [source[1]] +
          (source[2] + object.metadata.annotations[source[0]].trim()).split("/"))
        .filter(source, size(source) > 2 && source[2] != "")
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (has(object.spec.volumes) ? [] : [JSONPatch{op: "add", path: "/spec/volumes", value: []}]) +
          variables.sources.map(source, JSONPatch{op: "add", path: "/spec/volumes/-", value:
            source[1].lowerAscii() == "secret"
              ? Object.spec.volumes{name: source[0],
                  secret: Object.spec.volumes.secret{secretName: source[2], optional: true}}
              : Object.spec.volumes{name: source[0],
                  configMap: Object.spec.volumes.configMap{name: source[2], optional: true}}})
  failurePolicy: Fail
  reinvocationPolicy: Never
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: berth-vm-sources
spec:
  policyName: berth-vm-sources
