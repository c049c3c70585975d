//! What berth asks of a local cluster's API server. An `Err` means "not yet", and says why.

use berth_fault::{Code, Fault, OrFault, chain};
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::{ConfigMap, Node, NodeCondition, Pod, ServiceAccount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GetParams, GroupVersionKind, ListParams, Patch,
    PatchParams, PostParams,
};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config, ResourceExt};
use serde_json::{Map, json};

use crate::Cluster;
use crate::pki::{Identity, Pki};
use crate::settings::NodeSettings;
use crate::spec::Spec;

/// What the node controller puts on a node that cannot take pods yet.
const PASSING_TAINTS: [&str; 4] = [
    "node.kubernetes.io/disk-pressure",
    "node.kubernetes.io/network-unavailable",
    "node.kubernetes.io/not-ready",
    "node.kubernetes.io/unreachable",
];

pub struct Api {
    client: Client,
    /// The cluster has started before, so it has berth's objects, and perhaps admission rules of
    /// the user's that would refuse them now.
    pub is_established: bool,
}

impl Cluster {
    /// An administrator's client. It takes the forwarded port, as kubectl does.
    pub(crate) async fn api(&self, spec: &Spec) -> Result<Api, Fault> {
        let (pki, identity) = (Pki::at(&self.pki_folder()), Identity::administrator("berth"));
        Api::connect(&pki.kubeconfig(self.name(), spec.api_address(), &identity)?).await
    }
}

impl Api {
    async fn connect(kubeconfig: &str) -> Result<Self, Fault> {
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
        let client = Client::try_from(config).or_fault(code, failed)?;
        Ok(Self { client, is_established: false })
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub async fn is_ready(&self) -> Result<(), String> {
        self.answers("readyz").await
    }

    pub async fn serves_metrics(&self) -> Result<(), String> {
        self.answers("apis/metrics.k8s.io/v1beta1").await
    }

    async fn answers(&self, path: &str) -> Result<(), String> {
        let request = kube::core::Request::new("").get(path, &GetParams::default());
        self.client
            .request_text(request.map_err(|error| chain(&error))?)
            .await
            .map(drop)
            .map_err(reason)
    }

    pub async fn apply(&self, yaml: &str) -> Result<(), String> {
        for (resource, mut object) in manifests(yaml) {
            let objects = match object.namespace() {
                Some(namespace) => kube::Api::namespaced_with(self.client(), &namespace, &resource),
                None => kube::Api::<DynamicObject>::all_with(self.client(), &resource),
            };
            crate::choices::keep(&objects, &mut object).await.map_err(reason)?;
            let apply = PatchParams::apply("berth").force();
            let name = object.name_any();
            match objects.patch(&name, &apply, &Patch::Apply(&object)).await {
                Err(kube::Error::Api(refusal)) if self.is_established => {
                    tracing::warn!("{} {name} stays as it is: {}", resource.kind, refusal.message);
                }
                applied => drop(applied.map_err(reason)?),
            }
        }
        Ok(())
    }

    /// Every pod mounts a token of its service account and the cluster's CA certificate.
    pub async fn has_pod_defaults(&self) -> Result<(), String> {
        let accounts = kube::Api::<ServiceAccount>::namespaced(self.client(), "default");
        let maps = kube::Api::<ConfigMap>::namespaced(self.client(), "default");
        accounts.get("default").await.map_err(reason)?;
        maps.get("kube-root-ca.crt").await.map(drop).map_err(reason)
    }

    /// Makes the Node `name`, unless it exists. If it does, its status is from before a stop: returns
    /// the time of that report, and marks its pods unready, since they ended with it.
    pub async fn register_node(
        &self,
        name: &str,
        NodeSettings { labels, taints, .. }: &NodeSettings,
    ) -> Result<Option<Time>, String> {
        if let Some(node) = self.nodes().get_opt(name).await.map_err(reason)? {
            let ready = json!({"type": "Ready", "status": "False", "reason": "ClusterRestarted"});
            let patch = Patch::Strategic(json!({"status": {"conditions": [ready]}}));
            let params = PatchParams::default();
            let pods = self.pods_on(name).await?;
            let marks = pods.iter().map(|(api, pod)| api.patch_status(pod, &params, &patch));
            // The node puts right any that this misses.
            futures::future::join_all(marks).await;
            return Ok(ready_condition(&node).and_then(|ready| ready.last_heartbeat_time.clone()));
        }
        let labels: Map<_, _> =
            labels.iter().map(|label| (label.key.clone(), json!(label.value))).collect();
        let node =
            json!({"metadata": {"name": name, "labels": labels}, "spec": {"taints": taints}});
        let node = serde_json::from_value(node).map_err(|error| chain(&error))?;
        self.nodes().create(&PostParams::default(), &node).await.map(|_| None).map_err(reason)
    }

    /// The pod range of the node `name`, once it has made a report later than `stale`, and the
    /// scheduler would put a pod there.
    pub async fn ready_node(&self, name: &str, stale: Option<&Time>) -> Result<Ipv4Net, String> {
        usable(self.nodes().get(name).await.map_err(reason)?, stale)
    }

    /// Deletes a Node whose processes have ended, and the pods that it can no longer release.
    pub async fn forget_node(&self, name: &str) -> Result<(), String> {
        let at_once = DeleteParams::default().grace_period(0);
        match self.nodes().delete(name, &at_once).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            deleted => drop(deleted.map_err(reason)?),
        }
        let pods = self.pods_on(name).await?;
        // The controller manager collects any that this misses, a minute later.
        futures::future::join_all(pods.iter().map(|(api, pod)| api.delete(pod, &at_once))).await;
        Ok(())
    }

    async fn pods_on(&self, node: &str) -> Result<Vec<(kube::Api<Pod>, String)>, String> {
        let pods = kube::Api::<Pod>::all(self.client()).list_metadata(&on_node(node)).await;
        let place = |namespace: String| kube::Api::namespaced(self.client(), &namespace);
        let pods = pods.map_err(reason)?.into_iter();
        Ok(pods.map(|pod| (place(pod.namespace().unwrap_or_default()), pod.name_any())).collect())
    }

    fn nodes(&self) -> kube::Api<Node> {
        kube::Api::all(self.client())
    }
}

/// Selects the pods of `node`.
pub fn on_node(node: &str) -> ListParams {
    ListParams::default().fields(&format!("spec.nodeName={node}"))
}

pub fn ready_condition(node: &Node) -> Option<&NodeCondition> {
    node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")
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

fn usable(node: Node, stale: Option<&Time>) -> Result<Ipv4Net, String> {
    let ready = ready_condition(&node).ok_or("it has no Ready condition")?;
    if stale.is_some() && ready.last_heartbeat_time.as_ref() == stale {
        return Err("it has not reported since the cluster stopped".into());
    }
    if ready.status != "True" {
        return Err(format!("it is not Ready: {}", ready.message.as_deref().unwrap_or_default()));
    }
    let spec = node.spec.unwrap_or_default();
    // Other taints are an administrator's choice, and no wait would lift them.
    let mut taints = spec.taints.iter().flatten().map(|taint| taint.key.as_str());
    if let Some(key) = taints.find(|key| PASSING_TAINTS.contains(key)) {
        return Err(format!("it has the taint {key}"));
    }
    spec.pod_cidr.ok_or("it has no pod range")?.parse().map_err(|error| chain(&error))
}

pub fn reason(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message,
        other => chain(&other),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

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
            let outcome = usable(serde_json::from_value(node).unwrap(), None);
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
