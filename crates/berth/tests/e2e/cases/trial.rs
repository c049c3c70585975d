//! One run of one case, in a namespace of its own.

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Event, Namespace, Pod};
use kube::api::{AttachParams, DeleteParams, LogParams, Patch};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use kube::{Api, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::case::{Case, Step};
use super::cluster::{Cluster, Object};
use super::{pattern, shorthand};

/// How long one step may take. A node may need over a minute to look at a pod's volumes again.
const PATIENCE: Duration = Duration::from_mins(3);

struct Trial<'a> {
    cluster: &'a Cluster,
    namespace: String,
    pods: Api<Pod>,
    variables: BTreeMap<String, String>,
}

pub async fn run(cluster: &Cluster, case: &Case) -> Result<()> {
    let mut trial = Trial::begin(cluster).await?;
    let mut outcome = Ok(());
    for step in case.steps_for(cluster.node_kind) {
        let step = shorthand::fill_in(step, &trial.variables);
        if let Err(error) = trial.take(Step::deserialize(&step)?).await {
            outcome = Err(anyhow!("step: {step}\n{error:#}{}", trial.evidence().await?));
            break;
        }
    }
    // Whatever state a case leaves its pods in, the node must be able to remove them.
    outcome.and(trial.remove_pods().await)
}

impl<'a> Trial<'a> {
    async fn begin(cluster: &'a Cluster) -> Result<Self> {
        let wanted = Namespace::deserialize(json!({"metadata": {"generateName": "case-"}}))?;
        let namespaces = Api::all(cluster.client.clone());
        let namespace = namespaces.create(&<_>::default(), &wanted).await?.name_any();
        let variables = [
            ("namespace", namespace.clone()),
            ("node", cluster.node_name.clone()),
            ("scratch", format!("/run/{namespace}")),
        ];
        let trial = Self {
            cluster,
            pods: Api::namespaced(cluster.client.clone(), &namespace),
            namespace,
            variables: variables.map(|(name, value)| (name.into(), value)).into(),
        };
        // The API server refuses pods until a controller has made this.
        trial.await_match("serviceaccount/default", &json!({})).await?;
        Ok(trial)
    }

    async fn take(&mut self, step: Step) -> Result<()> {
        match step {
            Step::Create { create } => {
                for (object, body) in create {
                    self.create(&object, body).await.context(object)?;
                }
            }
            Step::Patch { mut patch, of, subresource } => {
                let Object { api, name, .. } = self.object(&of)?;
                shorthand::scripts(&mut patch);
                let (options, patch) = (<_>::default(), Patch::Strategic(patch));
                match subresource {
                    Some(part) => api.patch_subresource(&part, &name, &options, &patch).await?,
                    None => api.patch(&name, &options, &patch).await?,
                };
            }
            Step::Delete { delete, grace } => {
                let Object { api, name, .. } = self.object(&delete)?;
                let options = DeleteParams { grace_period_seconds: grace, ..<_>::default() };
                api.delete(&name, &options).await?;
            }
            Step::Gone { gone } => {
                let Object { api, name, .. } = self.object(&gone)?;
                self.retry(async || {
                    ensure!(api.get_opt(&name).await?.is_none(), "it is still there");
                    Ok(())
                })
                .await?;
            }
            Step::Await { r#await, of, keep } => {
                let found = self.await_match(&of, &r#await).await?;
                for (name, path) in keep {
                    let value = pattern::find(&found, &path);
                    ensure!(!value.is_null(), "there is no {path} to keep");
                    self.variables.insert(name, pattern::text(value));
                }
            }
            Step::Event { event } => {
                self.retry(async || {
                    let is_match = |each: &Event| pattern::check(&event, &json!(each)).is_ok();
                    ensure!(self.events().await?.iter().any(is_match), "no such event");
                    Ok(())
                })
                .await?;
            }
            Step::Prints { prints, of } => {
                let pod = self.await_match(&of, &json!({"phase": "~Succeeded|Failed"})).await?;
                let logs = self.logs(&of, "main").await?;
                pattern::check_output(&prints, &logs)?;
                pattern::check(&json!({"phase": "Succeeded"}), &pod)?;
            }
            Step::Logs { logs, of, container } => {
                self.retry(async || {
                    pattern::check_output(&logs, &self.logs(&of, &container).await?)
                })
                .await?;
            }
            Step::Exec { exec, container, output } => {
                let expected = output.unwrap_or("".into());
                let once = async || self.exec(&container, &exec).await;
                self.retry(async || pattern::check_output(&expected, &once().await?)).await?;
            }
            Step::Shell { shell, output, status } => {
                let folder = tempfile::tempdir()?;
                let mut shell = self.cluster.shell(&self.namespace, folder.path(), &shell)?;
                let ended = timeout(PATIENCE, shell.output()).await??;
                let printed = String::from_utf8_lossy(&ended.stdout);
                ensure!(ended.status.code() == Some(status), "{}: {printed}", ended.status);
                output.map_or(Ok(()), |expected| pattern::check_output(&expected, &printed))?;
            }
        }
        Ok(())
    }

    fn object(&self, object: &str) -> Result<Object> {
        self.cluster.object(&self.namespace, object)
    }

    async fn create(&self, object: &str, body: Value) -> Result<()> {
        let Object { api, resource, name } = self.object(object)?;
        let mut body = if resource.kind == "Pod" { shorthand::pod(body) } else { body };
        shorthand::scripts(&mut body);
        body["apiVersion"] = resource.api_version.into();
        body["kind"] = resource.kind.into();
        body["metadata"]["name"] = name.into();
        // Strict, or a misspelt field would be dropped and the case would test something else.
        let mut request = kube::core::Request::new(api.resource_url())
            .create(&<_>::default(), body.to_string().into())?;
        *request.uri_mut() = format!("{}?fieldValidation=Strict", api.resource_url()).parse()?;
        self.cluster.client.request_text(request).await?;
        Ok(())
    }

    /// A watch, so that a state which lasts only a moment is seen too.
    async fn await_match(&self, object: &str, expected: &Value) -> Result<Value> {
        let Object { api, name, .. } = self.object(object)?;
        let mut versions = pin!(watch_object(api, &name).default_backoff());
        let deadline = Instant::now() + PATIENCE;
        let mut last = anyhow!("the API server did not answer");
        while let Ok(Some(version)) = timeout_at(deadline, versions.next()).await {
            let checked = version.map_err(Into::into).and_then(|found| {
                let found = json!(found);
                pattern::check(expected, &found).map(|()| found)
            });
            match checked {
                Ok(found) => return Ok(found),
                Err(error) => last = error,
            }
        }
        Err(last)
    }

    /// Repeats `attempt` until it succeeds. When patience runs out, the error is its last one.
    async fn retry(&self, attempt: impl AsyncFn() -> Result<()>) -> Result<()> {
        let began = Instant::now();
        loop {
            match timeout(PATIENCE, attempt()).await? {
                Err(_) if began.elapsed() < PATIENCE => {}
                outcome => return outcome,
            }
            sleep((began.elapsed() / 5).clamp(Duration::from_millis(200), Duration::from_secs(2)))
                .await;
        }
    }

    async fn logs(&self, pod: &str, container: &str) -> Result<String> {
        let options = LogParams { container: Some(container.into()), ..<_>::default() };
        Ok(self.pods.logs(&self.object(pod)?.name, &options).await?)
    }

    /// Over a WebSocket. The script must succeed.
    async fn exec(&self, container: &str, script: &str) -> Result<String> {
        let options = AttachParams::default().container(container).stderr(false);
        let script = format!("exec 2>&1\n{script}");
        let mut process = self.pods.exec("test", ["sh", "-ec", &script], &options).await?;
        let status = process.take_status().context("no status stream")?;
        let mut output = String::new();
        process.stdout().context("no output stream")?.read_to_string(&mut output).await?;
        let status = status.await.context("no status")?;
        ensure!(status.status.as_deref() == Some("Success"), "{:?}: {output}", status.message);
        Ok(output)
    }

    async fn events(&self) -> Result<Vec<Event>> {
        let events = Api::namespaced(self.cluster.client.clone(), &self.namespace);
        Ok(events.list(&<_>::default()).await?.items)
    }

    /// What a person would look at next.
    async fn evidence(&self) -> Result<String> {
        let mut lines = String::new();
        for pod in self.pods.list(&<_>::default()).await?.iter().take(3) {
            let logs = self.logs(&format!("pod/{}", pod.name_any()), "main").await;
            let logs: String = logs.unwrap_or_default().chars().take(1000).collect();
            lines += &format!("\npod {}: {}\nlogs: {logs:?}", pod.name_any(), json!(pod.status));
        }
        for Event { reason, message, .. } in self.events().await?.into_iter().take(20) {
            let (reason, message) = (reason.unwrap_or_default(), message.unwrap_or_default());
            lines += &format!("\nevent {reason}: {message}");
        }
        Ok(lines)
    }

    /// The namespace stays: deleting it would cost the control plane more than the case did.
    async fn remove_pods(&self) -> Result<()> {
        let options = DeleteParams::default().grace_period(1);
        self.pods.delete_collection(&options, &<_>::default()).await?;
        self.retry(async || {
            let left = self.pods.list(&<_>::default()).await?.items;
            ensure!(left.is_empty(), "a deleted pod stays: {}", json!(left[0]));
            Ok(())
        })
        .await
    }
}
