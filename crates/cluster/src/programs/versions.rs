//! Which releases a folder of programs has, and which changes of release are safe.

use std::process::Command;

use berth_fault::{Code, Fault};
use serde::{Deserialize, Serialize};

use super::{API_SERVER, ETCD, Programs};

/// Minor releases: of Kubernetes 1, and of etcd 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versions {
    kubernetes: u32,
    etcd: u32,
}

impl Programs {
    pub(crate) fn minor_release(&self, program: &str) -> Result<u32, Fault> {
        let path = self.folder.join(program);
        let unusable = Fault::new(
            Code::ControlPlaneMissing,
            format!("{} does not tell its version", path.display()),
        )
        .fix("check that it is whole, and for this machine's CPU");
        let said = Command::new(&path).arg("--version").env_clear().output();
        let said = said.map_err(|error| unusable.clone().caused_by(&error))?;
        let minor = String::from_utf8_lossy(&said.stdout)
            .split('.')
            .nth(1)
            .and_then(|minor| minor.parse().ok());
        minor.ok_or_else(|| unusable.evidence(String::from_utf8_lossy(&said.stderr).trim()))
    }

    pub(crate) fn versions(&self) -> Result<Versions, Fault> {
        Ok(Versions {
            kubernetes: self.minor_release(API_SERVER)?,
            etcd: self.minor_release(ETCD)?,
        })
    }
}

impl Versions {
    /// Both projects upgrade one minor release at a time, and neither reads a later one's data.
    pub fn can_follow(self, cluster: Self) -> Result<(), Fault> {
        let parts = [
            ("Kubernetes 1", cluster.kubernetes, self.kubernetes, "--kubernetes-version"),
            ("etcd 3", cluster.etcd, self.etcd, "--etcd-version"),
        ];
        let Some((name, old, new, flag)) =
            parts.into_iter().find(|&(_, old, new, _)| new != old && new != old + 1)
        else {
            return Ok(());
        };
        Err(Fault::new(
            Code::SettingsConflict,
            format!("the cluster has {name}.{old}, and these programs are {name}.{new}"),
        )
        .fix(format!("use {name}.{old} or {name}.{}; for images, that is {flag}", old + 1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_may_be_the_same_or_the_next() {
        let check = |kubernetes, etcd| {
            Versions { kubernetes, etcd }.can_follow(Versions { kubernetes: 34, etcd: 4 })
        };
        assert_eq!([check(34, 4), check(35, 5)], [Ok(()), Ok(())]);
        assert_eq!(
            check(34, 6).unwrap_err().summary,
            "the cluster has etcd 3.4, and these programs are etcd 3.6"
        );
        assert!(check(33, 4).is_err());
    }
}
