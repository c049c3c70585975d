//! What berth asks of a cluster's API server. An `Err` means "not yet", and says why.

mod dial;
mod nodes;
mod signing;

use berth_fault::{Code, Fault, OrFault, chain};
use k8s_openapi::api::core::v1::{ConfigMap, ServiceAccount};
use kube::api::{ApiResource, DynamicObject, GetParams, GroupVersionKind, Patch, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config, ResourceExt};
use serde_json::{Value, json};

use crate::Cluster;
use crate::pki::{Identity, Pki};
use crate::spec::Spec;
pub use dial::{Caller, SERVER_NAME};
pub use nodes::{address_of, is_node_ready, on_node, pod_range_of, ready_condition};
pub use signing::{Signer, serving_certificate};

pub struct Api {
    client: Client,
    /// The cluster has started before, so it has berth's objects, and perhaps admission rules of
    /// the user's that would refuse them now.
    pub is_established: bool,
}

impl Cluster {
    /// An administrator's client. It takes the forwarded port, as kubectl does.
    pub(crate) async fn api(&self, spec: &Spec) -> Result<Api, Fault> {
        let (pki, identity) = (Pki::at(&self.home.pki_folder()), Identity::administrator("berth"));
        Api::connect(&pki.kubeconfig(self.name(), spec.api_address(), &identity)?).await
    }
}

impl From<Client> for Api {
    fn from(client: Client) -> Self {
        Self { client, is_established: false }
    }
}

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
        Ok(Client::try_from(config).or_fault(code, failed)?.into())
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    pub async fn is_ready(&self) -> Result<(), String> {
        self.ask("readyz").await.map_err(reason)
    }

    /// For a caller that may have no right to ask, and then learns only that the server answers.
    pub async fn seems_ready(&self) -> bool {
        match self.ask("readyz").await {
            Err(kube::Error::Api(status)) => matches!(status.code, 401 | 403),
            answer => answer.is_ok(),
        }
    }

    pub async fn serves_metrics(&self) -> Result<(), String> {
        self.ask("apis/metrics.k8s.io/v1beta1").await.map_err(reason)
    }

    pub async fn serves_tenants(&self) -> Result<(), String> {
        self.ask("apis/tenancy.berth/v1/tenants/system").await.map_err(reason)
    }

    async fn ask(&self, path: &str) -> kube::Result<()> {
        let request = kube::core::Request::new("").get(path, &GetParams::default());
        self.client.request_text(request.map_err(kube::Error::BuildRequest)?).await.map(drop)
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

/// A Secret, and the right of `user` to read it, as YAML. The three objects share `metadata`.
pub fn private_secret(metadata: &Value, data: &Value, user: &str) -> String {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let secret = &metadata["name"];
    let objects = [
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}),
        json!({
            "apiVersion": format!("{RBAC}/v1"), "kind": "Role", "metadata": metadata,
            "rules": [{
                "apiGroups": [""], "resources": ["secrets"], "resourceNames": [secret],
                "verbs": ["get", "list", "watch"],
            }],
        }),
        json!({
            "apiVersion": format!("{RBAC}/v1"), "kind": "RoleBinding", "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": secret},
            "subjects": [{"apiGroup": RBAC, "kind": "User", "name": user}],
        }),
    ];
    objects.map(|object| object.to_string()).join("\n---\n")
}

pub fn reason(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message,
        other => chain(&other),
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn the_manifests_let_nodes_only_read() {
        let [(roles, role), (bindings, binding), ..] = &manifests(crate::MANIFESTS)[..] else {
            panic!("a role and its binding come first")
        };
        assert_eq!([&roles.plural, &bindings.plural], ["clusterroles", "clusterrolebindings"]);
        for rule in role.data["rules"].as_array().unwrap() {
            assert_eq!(rule["verbs"], json!(["get", "list", "watch"]));
        }
        assert_eq!(binding.data["roleRef"]["name"], role.name_any());
        assert_eq!(binding.data["subjects"][0]["name"], "system:nodes");
    }
}
