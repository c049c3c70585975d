//! A client of one control plane, for tests that make more calls than kubectl could keep up with.

use std::time::Duration;

use berth_rig::eventually;
use k8s_openapi::api::core::v1::Pod;
use kube::api::LogParams;
use kube::config::Kubeconfig;
use kube::{Client, Config};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use crate::kube::Kube;

/// The pods of the namespace `default`. Each call is repeated until the API server has taken it.
pub struct Pods {
    runtime: Runtime,
    api: kube::Api<Pod>,
}

impl Pods {
    pub fn of(kube: &Kube) -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let file = Kubeconfig::read_from(&kube.kubeconfig).unwrap();
        let api = runtime.block_on(async {
            let config = Config::from_custom_kubeconfig(file, &<_>::default()).await.unwrap();
            kube::Api::namespaced(Client::try_from(config).unwrap(), "default")
        });
        Self { runtime, api }
    }

    pub fn create(&self, pod: &Value) {
        let pod: Pod = serde_json::from_value(pod.clone()).unwrap();
        self.insist(409, async || self.api.create(&<_>::default(), &pod).await);
    }

    pub fn delete(&self, name: &str) {
        self.insist(404, async || self.api.delete(name, &<_>::default()).await);
    }

    pub fn list(&self) -> Vec<Value> {
        let list = self.insist(0, async || self.api.list(&<_>::default()).await).unwrap();
        list.iter().map(|pod| serde_json::to_value(pod).unwrap()).collect()
    }

    /// What the pod has written in the last so many `seconds`.
    pub fn log(&self, name: &str, seconds: u64) -> String {
        let since = LogParams { since_seconds: Some(seconds.cast_signed()), ..<_>::default() };
        self.insist(0, async || self.api.logs(name, &since).await).unwrap()
    }

    /// The status `repeated` means that an earlier attempt got through, and gives `None`.
    fn insist<T>(&self, repeated: u16, call: impl AsyncFn() -> kube::Result<T>) -> Option<T> {
        let attempt = async || tokio::time::timeout(Duration::from_secs(10), call()).await;
        eventually("the API server", || match self.runtime.block_on(attempt()) {
            Ok(Ok(answer)) => Ok(Some(answer)),
            Ok(Err(kube::Error::Api(status))) if status.code == repeated => Ok(None),
            Ok(Err(error)) => Err(error.to_string()),
            Err(elapsed) => Err(elapsed.to_string()),
        })
    }
}

pub fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}

pub fn is_ready(pod: &Value) -> bool {
    let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|each| each["type"] == "Ready" && each["status"] == "True")
}
