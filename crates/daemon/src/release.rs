//! A node's last word on a pod: the removal of its object.

use kube::api::{DeleteParams, ListParams, Preconditions};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

/// Removes the object at once, if it is still that pod's.
pub async fn release_pod<P>(pods: &Api<P>, node: &str, name: &str, uid: &str) -> kube::Result<()>
where
    P: Resource + Clone + DeserializeOwned + std::fmt::Debug,
{
    let this_one = Preconditions { uid: Some(uid.into()), resource_version: None };
    let params = DeleteParams::default().grace_period(0).preconditions(this_one);
    match pods.delete(name, &params).await {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
        // NodeRestriction says this of any pod that its cache lacks, as it does after a restart.
        // A node may not get a pod that is gone, but it may list its own.
        Err(kube::Error::Api(status)) if status.code == 404 => {
            let fields = format!("spec.nodeName={node},metadata.name={name}");
            let found = pods.list(&ListParams::default().fields(&fields)).await?;
            match found.iter().any(|pod| pod.meta().uid.as_deref() == Some(uid)) {
                true => Err(kube::Error::Api(status)),
                false => Ok(()),
            }
        }
        other => other.map(drop),
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use hyper::{Method, Request, Response};
    use k8s_openapi::api::core::v1::Pod;
    use kube::client::Body;

    use super::*;

    /// Against a server that finds no pod to delete, and lists `items`.
    async fn release(items: &'static str) -> kube::Result<()> {
        let server = tower::service_fn(move |request: Request<Body>| async move {
            let (code, text) = match *request.method() {
                Method::DELETE => (404, r#"{"status": "Failure", "code": 404}"#.into()),
                _ => (200, format!(r#"{{"metadata": {{}}, "items": [{items}]}}"#)),
            };
            let response = Response::builder().status(code).body(Body::from(text.into_bytes()));
            Ok::<_, Infallible>(response.unwrap())
        });
        let pods = Api::<Pod>::default_namespaced(kube::Client::new(server, "default"));
        release_pod(&pods, "node", "web", "1").await
    }

    #[tokio::test]
    async fn not_found_is_believed_only_if_a_list_agrees() {
        release("").await.unwrap();
        release(r#"{"metadata": {"name": "web", "uid": "2"}}"#).await.unwrap();
        release(r#"{"metadata": {"name": "web", "uid": "1"}}"#).await.unwrap_err();
    }
}
