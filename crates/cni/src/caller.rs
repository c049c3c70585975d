//! The specification's verbs, each over a chain of plugins.

use std::pin::Pin;
use std::time::Duration;

use berth_fault::Fault;
use serde_json::{Map, Value, json};
use tokio::process::Command;
use tokio::time::{Instant, sleep_until, timeout};

use crate::answer::Answer;
use crate::cause::Call;
use crate::process::Process;
use crate::{Attachment, Config, Folders, INTERFACE, Plugin, Version};

/// A call that has run this long has stalled. Most take a twentieth of it.
pub const STALL: Duration = Duration::from_millis(1500);

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Is told of a call that has stalled, and gives it up by ending the future that it returns.
pub type OnStall<'a> = dyn Fn(Fault) -> Pin<Box<dyn Future<Output = ()> + Send>> + Send + Sync + 'a;

/// Dropping a call's future kills the plugin that it is running.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub folders: &'a Folders,
    /// For each plugin.
    pub deadline: Duration,
    pub on_stall: Option<&'a OnStall<'a>>,
}

impl Caller<'_> {
    /// Returns the last plugin's result. Whatever comes of it, a DEL is owed.
    pub async fn add(&self, config: &Config, attachment: &Attachment) -> Result<Value, Fault> {
        let mut result = None;
        for plugin in &config.plugins {
            let extra = extras(plugin, attachment, result.as_ref());
            result = self.call("ADD", config, plugin, Some(attachment), extra).await?;
        }
        Ok(result.unwrap_or_default())
    }

    pub async fn delete(&self, config: &Config, attachment: &Attachment) -> Result<(), Fault> {
        let result = attachment.result.as_ref().filter(|_| config.version >= Version::CHECK);
        for plugin in config.plugins.iter().rev() {
            let extra = extras(plugin, attachment, result);
            self.call("DEL", config, plugin, Some(attachment), extra).await?;
        }
        Ok(())
    }

    /// Fails if the plugin that made the interface does. What later ones say is only returned:
    /// released versions of portmap and bandwidth fail the CHECK of a healthy pod.
    pub async fn check(&self, attachment: &Attachment) -> Result<Vec<Fault>, Fault> {
        let allows = |config: &&Config| config.version >= Version::CHECK && !config.disable_check;
        let (Some(config), Some(result)) =
            (attachment.config.as_ref().filter(allows), &attachment.result)
        else {
            return Ok(Vec::new());
        };
        let mut doubts = Vec::new();
        for (index, plugin) in config.plugins.iter().enumerate() {
            let extra = extras(plugin, attachment, Some(result));
            match self.call("CHECK", config, plugin, Some(attachment), extra).await {
                Err(fault) if index == 0 => return Err(fault),
                checked => doubts.extend(checked.err()),
            }
        }
        Ok(doubts)
    }

    /// Whether the plugins could serve an ADD. Before version 1.1 they cannot be asked.
    pub async fn status(&self, config: &Config) -> Result<(), Fault> {
        for plugin in config.plugins.iter().filter(|_| config.version >= Version::LATEST) {
            self.call("STATUS", config, plugin, None, Map::new()).await?;
        }
        Ok(())
    }

    /// GC: lets the plugins free all but the attachments `ids`. No ADD or DEL may run meanwhile.
    /// Carries on past a failure, and reports the first.
    pub async fn collect(&self, config: &Config, ids: &[String]) -> Result<(), Fault> {
        let valid: Value =
            ids.iter().map(|id| json!({"containerID": id, "ifname": INTERFACE})).collect();
        // The specification's first edition had the second name, and some plugins still read it.
        let keys = ["cni.dev/valid-attachments", "cni.dev/attachments"];
        let extra = Map::from_iter(keys.map(|key| (key.into(), valid.clone())));
        let mut outcome = Ok(());
        for plugin in config.plugins.iter().filter(|_| config.has_collection()) {
            let collected = self.call("GC", config, plugin, None, extra.clone()).await;
            outcome = outcome.and(collected.map(drop));
        }
        outcome
    }

    /// Of the versions that `config` offers, the latest that no plugin's VERSION rules out.
    pub async fn negotiate(&self, config: &Config) -> Version {
        let mut versions = config.versions.clone();
        for plugin in config.plugins.iter().filter(|_| config.versions.len() > 1) {
            let answer = self.call("VERSION", config, plugin, None, Map::new()).await;
            let answer = answer.ok().flatten().unwrap_or_default();
            if let Some(supported) = answer["supportedVersions"].as_array() {
                versions.retain(|version| supported.contains(&version.to_string().into()));
            }
        }
        versions.pop().unwrap_or(config.version)
    }

    /// Runs one plugin. Only a successful ADD is sure to give a document.
    async fn call(
        &self,
        verb: &str,
        config: &Config,
        plugin: &Plugin,
        attachment: Option<&Attachment>,
        extra: Map<String, Value>,
    ) -> Result<Option<Value>, Fault> {
        let call = Call { folders: self.folders, config, kind: &plugin.kind, verb };
        let program = self.folders.find(&plugin.kind)?;
        let mut command = Command::new(&program);
        self.set_environment(&mut command, verb, attachment);
        let mut process = Process::start(command, request(config, plugin, extra))
            .map_err(|error| call.unstarted(&program, &error))?;
        let deadline = Instant::now() + self.deadline;

        let status = match timeout(STALL.min(self.deadline), process.wait()).await {
            Ok(status) => status,
            Err(_) => {
                let hung = |how: &str, process: &Process| {
                    call.hung(how, process.doings(), &process.stderr.text())
                };
                let mut given_up: Pin<Box<dyn Future<Output = ()> + Send>> =
                    Box::pin(std::future::pending());
                let mut told = None;
                loop {
                    // What it is waiting for can change, and on a busy host it may only now have begun to wait.
                    let stall = hung("is not answering", &process);
                    if let Some(on_stall) = self.on_stall.filter(|_| told.as_ref() != Some(&stall))
                    {
                        given_up = on_stall(told.insert(stall.clone()).clone());
                    }
                    tokio::select! {
                        status = process.wait() => break status,
                        () = &mut given_up => return Err(stall),
                        () = tokio::time::sleep(2 * STALL) => {}
                        () = sleep_until(deadline) => {
                            let how = format!("was killed after {:?} without answering", self.deadline);
                            return Err(hung(&how, &process));
                        }
                    }
                }
            }
        };
        let status = status.map_err(|error| call.unstarted(&program, &error))?;
        let answer = Answer::parse(&process.stdout.text());
        match status.success() && answer.error.is_none() {
            true if answer.result.is_some() || verb != "ADD" => Ok(answer.result),
            _ => Err(call.failed(status, &answer, &process.stderr.text())),
        }
    }

    /// Nothing else is inherited: berth's proxy for images would capture calls to the API server.
    fn set_environment(&self, command: &mut Command, verb: &str, attachment: Option<&Attachment>) {
        let own_path = std::env::var("PATH").ok().filter(|path| !path.is_empty());
        let path = own_path.map_or(SYSTEM_PATH.into(), |own| format!("{own}:{SYSTEM_PATH}"));
        let programs = std::env::join_paths(&self.folders.programs).unwrap_or_default();
        command.env_clear().env("PATH", path).env("CNI_COMMAND", verb).env("CNI_PATH", programs);
        let Some(attachment @ Attachment { id, pod, .. }) = attachment else { return };
        let arguments = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={};K8S_POD_NAME={};\
             K8S_POD_INFRA_CONTAINER_ID={id};K8S_POD_UID={}",
            pod.namespace, pod.name, pod.uid
        );
        // After a reboot there is none, and a plugin then frees what it can.
        let namespace = Some(attachment.namespace()).filter(|path| path.exists());
        command.env("CNI_CONTAINERID", id).env("CNI_IFNAME", INTERFACE).env("CNI_ARGS", arguments);
        command.env("CNI_NETNS", namespace.unwrap_or_default());
    }
}

/// What a call about `attachment` adds to the plugin's own config.
fn extras(plugin: &Plugin, attachment: &Attachment, result: Option<&Value>) -> Map<String, Value> {
    let mut wanted = attachment.capabilities.clone();
    wanted.retain(|name, _| plugin.has_capability(name));
    let runtime = (!wanted.is_empty()).then(|| ("runtimeConfig".into(), wanted.into()));
    runtime.into_iter().chain(result.map(|result| ("prevResult".into(), result.clone()))).collect()
}

/// `capabilities` stays in, against the letter of the specification: its own library leaves it,
/// and Multus reads it.
fn request(config: &Config, plugin: &Plugin, extra: Map<String, Value>) -> Vec<u8> {
    let mut body = plugin.body.clone();
    body.retain(|key, _| !key.starts_with("cni.dev/") && key != "prevResult");
    body.extend(extra);
    body.insert("name".into(), config.name.clone().into());
    body.insert("cniVersion".into(), config.version.to_string().into());
    Value::from(body).to_string().into_bytes()
}
