//! Docker's credential helpers: programs that a `config.json` names instead of holding passwords.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::keychain::{Credential, Pattern};
use crate::reference::DOCKER_HUB;

const PATIENCE: Duration = Duration::from_secs(30);

/// The helpers of one config file.
#[derive(Clone, Debug)]
pub struct Helpers {
    file: PathBuf,
    default: Option<String>,
    by_host: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    username: String,
    secret: String,
}

impl Helpers {
    pub fn new(
        file: &Path,
        default: Option<String>,
        by_key: Option<BTreeMap<String, String>>,
    ) -> Self {
        let by_key = by_key.into_iter().flatten();
        let by_host = by_key.map(|(key, helper)| (Pattern::parse(&key).host, helper)).collect();
        Self { file: file.into(), default, by_host }
    }

    /// The credential that a helper keeps for `host`, or what went wrong in asking.
    pub async fn ask(&self, host: &str) -> Result<Option<Credential>, String> {
        let helper = self.by_host.get(host).or(self.default.as_ref());
        let Some(helper) = helper.filter(|name| !name.is_empty() && !name.contains('/')) else {
            return Ok(None);
        };
        let program = format!("docker-credential-{helper}");
        let server = if host == DOCKER_HUB { "https://index.docker.io/v1/" } else { host };
        let output = tokio::time::timeout(PATIENCE, self.run(&program, server))
            .await
            .map_err(|_| format!("{program} did not answer in {PATIENCE:?}"))?
            .map_err(|error| format!("cannot run {program}: {error}"))?;
        match serde_json::from_slice(&output.stdout) {
            Ok(Answer { secret, .. }) if secret.is_empty() => Ok(None),
            Ok(Answer { username, secret }) if username == "<token>" => {
                Ok(Some(Credential::RefreshToken(secret)))
            }
            Ok(Answer { username: user, secret: password }) => {
                Ok(Some(Credential::Password { user, password }))
            }
            Err(_) if output.stdout.starts_with(b"credentials not found") => Ok(None),
            // What it printed is not quoted, since it may hold a secret.
            Err(_) => Err(format!("{program} gave no credentials ({})", output.status)),
        }
    }

    async fn run(&self, program: &str, server: &str) -> io::Result<Output> {
        let mut command = Command::new(program);
        command.arg("get").kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        // Under sudo the file is the invoking user's, and so are the keyring and the cloud logins.
        let file = std::fs::metadata(&self.file)?;
        if rustix::process::geteuid().is_root() && file.uid() != 0 {
            command.uid(file.uid()).gid(file.gid());
            let folder = self.file.parent().filter(|folder| folder.ends_with(".docker"));
            command.envs(folder.and_then(Path::parent).map(|home| ("HOME", home)));
        }
        let mut child = command.spawn()?;
        if let Some(mut input) = child.stdin.take() {
            // A helper may answer without reading.
            _ = input.write_all(server.as_bytes()).await;
        }
        child.wait_with_output().await
    }
}
