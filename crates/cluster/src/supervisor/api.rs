//! What the supervisor asks of the API server while a cluster starts. An `Err` means "not yet",
//! and says why.

use berth_fault::{Code, Fault, OrFault, chain};
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::{ConfigMap, Node, ServiceAccount};
use kube::api::{ApiResource, DynamicObject, GetParams, GroupVersionKind, Patch, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config, ResourceExt};

pub struct Api(Client);

impl Api {
    pub async fn connect(kubeconfig: &str) -> Result<Self, Fault> {
        let failed = || "cannot make a client for the API server";
        let code = Code::ClusterStartFailed;
        let mut kubeconfig = Kubeconfig::from_yaml(kubeconfig).or_fault(code, failed)?;
        // kube would parse HTTPS_PROXY and use it even for a loopback address. This stands in for
        // the variable, and is removed below.
        for cluster in kubeconfig.clusters.iter_mut().flat_map(|named| &mut named.cluster) {
            cluster.proxy_url.clone_from(&cluster.server);
        }
        let config =
            Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
        let mut config = config.or_fault(code, failed)?;
        config.proxy_url = None;
        config.default_retry = false;
        Client::try_from(config).map(Self).or_fault(code, failed)
    }

    pub async fn is_ready(&self) -> Result<(), String> {
        self.answers("readyz").await
    }

    pub async fn serves_metrics(&self) -> Result<(), String> {
        self.answers("apis/metrics.k8s.io/v1beta1").await
    }

    async fn answers(&self, path: &str) -> Result<(), String> {
        let request = kube::core::Request::new("").get(path, &GetParams::default());
        self.0.request_text(request.map_err(|error| chain(&error))?).await.map(drop).map_err(reason)
    }

    pub async fn apply(&self, yaml: &str) -> Result<(), String> {
        for (resource, object) in manifests(yaml) {
            let objects = match object.namespace() {
                Some(namespace) => {
                    kube::Api::namespaced_with(self.0.clone(), &namespace, &resource)
                }
                None => kube::Api::<DynamicObject>::all_with(self.0.clone(), &resource),
            };
            let apply = PatchParams::apply("berth").force();
            objects
                .patch(&object.name_any(), &apply, &Patch::Apply(&object))
                .await
                .map_err(reason)?;
        }
        Ok(())
    }

    /// Every pod mounts a token of its service account and the cluster's CA certificate.
    pub async fn has_pod_defaults(&self) -> Result<(), String> {
        let accounts = kube::Api::<ServiceAccount>::namespaced(self.0.clone(), "default");
        let maps = kube::Api::<ConfigMap>::namespaced(self.0.clone(), "default");
        accounts.get("default").await.map_err(reason)?;
        maps.get("kube-root-ca.crt").await.map(drop).map_err(reason)
    }

    /// The pod range of the node `name`, once the scheduler would put a pod there.
    pub async fn ready_node(&self, name: &str) -> Result<Ipv4Net, String> {
        usable(kube::Api::all(self.0.clone()).get(name).await.map_err(reason)?)
    }
}

fn manifests(yaml: &str) -> Vec<(ApiResource, DynamicObject)> {
    let objects: Vec<DynamicObject> =
        serde_saphyr::from_multiple(yaml).expect("berth's manifests are valid");
    let resource = |object: &DynamicObject| {
        let kind = object.types.as_ref().and_then(|types| GroupVersionKind::try_from(types).ok());
        ApiResource::from_gvk(&kind.expect("each of berth's manifests has a kind"))
    };
    objects.into_iter().map(|object| (resource(&object), object)).collect()
}

fn usable(node: Node) -> Result<Ipv4Net, String> {
    let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
    let ready = conditions.into_iter().find(|condition| condition.type_ == "Ready");
    let ready = ready.ok_or("it has no Ready condition")?;
    if ready.status != "True" {
        return Err(format!("it is not Ready: {}", ready.message.unwrap_or_default()));
    }
    let spec = node.spec.unwrap_or_default();
    // Other taints are an administrator's choice, and no wait would lift them.
    let mut taints = spec.taints.iter().flatten().map(|taint| taint.key.as_str());
    if let Some(key) = taints.find(|key| key.starts_with("node.kubernetes.io/")) {
        return Err(format!("it has the taint {key}"));
    }
    spec.pod_cidr.ok_or("it has no pod range")?.parse().map_err(|error| chain(&error))
}

fn reason(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message,
        other => chain(&other),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn the_manifests_let_nodes_only_read() {
        let [(roles, role), (bindings, binding)] = &manifests(crate::MANIFESTS)[..] else {
            panic!("two objects")
        };
        assert_eq!([&roles.plural, &bindings.plural], ["clusterroles", "clusterrolebindings"]);
        for rule in role.data["rules"].as_array().unwrap() {
            assert_eq!(rule["verbs"], json!(["get", "list", "watch"]));
        }
        assert_eq!(binding.data["roleRef"]["name"], role.name_any());
        assert_eq!(binding.data["subjects"][0]["name"], "system:nodes");
    }

    #[test]
    fn a_node_is_usable_when_ready_untainted_and_given_a_range() {
        let check = |ready: &str, spec: Value| {
            let conditions = json!([{"type": "Ready", "status": ready, "message": "starting"}]);
            let node = json!({"spec": spec, "status": {"conditions": conditions}});
            let outcome = usable(serde_json::from_value(node).unwrap());
            outcome.map_or_else(|reason| reason, |range| range.to_string())
        };
        let taints = json!([{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}]);
        assert_eq!(check("False", json!({})), "it is not Ready: starting");
        assert_eq!(
            check("True", json!({"taints": taints})),
            "it has the taint node.kubernetes.io/not-ready"
        );
        assert_eq!(check("True", json!({})), "it has no pod range");
        assert_eq!(check("True", json!({"podCIDR": "10.244.0.0/24"})), "10.244.0.0/24");
    }
}
