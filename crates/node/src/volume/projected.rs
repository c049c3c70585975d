//! Works out the files of a ConfigMap, Secret, downward API or projected volume.

use std::collections::BTreeMap;
use std::path::{Component, Path};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use berth_fault::{Code, Fault};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{
    DownwardAPIVolumeFile, KeyToPath, ServiceAccountTokenProjection, Volume, VolumeProjection,
};

use super::atomic::{File, Files};
use super::ownership;
use crate::container::downward::{self, Facts};
use crate::pod::PodContext;
use crate::source::{DataKind, Token};

/// For all the files of a pod outside `system`. They are in the node's memory, and not the pod's.
pub const TENANT_ROOM: usize = 16 << 20;

/// A pod's tokens. Clones share them, so a pod that another volume holds up does not ask for new
/// ones at each try.
#[derive(Clone, Default)]
pub struct Tokens(Arc<Mutex<Granted>>);

/// By audience and lifetime, each with the time to replace it.
type Granted = BTreeMap<(Option<String>, Option<i64>), (Token, Timestamp)>;

impl Tokens {
    pub fn renew_at(&self) -> Option<Timestamp> {
        self.granted().values().map(|&(_, renew_at)| renew_at).min()
    }

    fn granted(&self) -> MutexGuard<'_, Granted> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The kubelet's rule: a token is replaced after 80% of its life, or a day.
    async fn get(
        &self,
        pod: &PodContext,
        request: &ServiceAccountTokenProjection,
    ) -> Result<String, Fault> {
        let (key, now) = ((request.audience.clone(), request.expiration_seconds), Timestamp::now());
        if let Some((token, _)) = self.granted().get(&key).filter(|&&(_, renew_at)| now < renew_at)
        {
            return Ok(token.secret.clone());
        }
        let token = pod.tenant.source.token(&pod.desired, request).await?;
        let life = token
            .expires
            .duration_since(now)
            .clamp(SignedDuration::from_secs(10), SignedDuration::from_hours(30));
        self.granted().insert(key, (token.clone(), now + life * 4 / 5));
        Ok(token.secret)
    }
}

/// `None` for a volume of another kind. They may have `room` bytes together.
pub async fn files(
    pod: &PodContext,
    volume: &Volume,
    tokens: &Tokens,
    room: usize,
) -> Result<Option<Files>, Fault> {
    let projection = |mode: Option<i32>| Projection {
        pod,
        default_mode: mode.unwrap_or(0o644),
        files: Files::new(),
        room,
    };
    let mut into;
    if let Some(map) = &volume.config_map {
        into = projection(map.default_mode);
        into.data(DataKind::ConfigMap, &map.name, map.items.as_deref(), map.optional).await?;
    } else if let Some(secret) = &volume.secret {
        into = projection(secret.default_mode);
        let name = secret.secret_name.as_deref().unwrap_or_default();
        into.data(DataKind::Secret, name, secret.items.as_deref(), secret.optional).await?;
    } else if let Some(downward) = &volume.downward_api {
        into = projection(downward.default_mode);
        into.downward(downward.items.as_deref())?;
    } else if let Some(projected) = &volume.projected {
        into = projection(projected.default_mode);
        for source in projected.sources.iter().flatten() {
            into.source(source, tokens).await?;
        }
    } else {
        return Ok(None);
    }
    Ok(Some(into.files))
}

struct Projection<'a> {
    pod: &'a PodContext,
    default_mode: i32,
    files: Files,
    room: usize,
}

impl Projection<'_> {
    async fn source(&mut self, source: &VolumeProjection, tokens: &Tokens) -> Result<(), Fault> {
        if let Some(map) = &source.config_map {
            self.data(DataKind::ConfigMap, &map.name, map.items.as_deref(), map.optional).await?;
        }
        if let Some(secret) = &source.secret {
            self.data(DataKind::Secret, &secret.name, secret.items.as_deref(), secret.optional)
                .await?;
        }
        if let Some(downward) = &source.downward_api {
            self.downward(downward.items.as_deref())?;
        }
        if let Some(request) = &source.service_account_token {
            // Where it is known who will read the token, no one else may.
            let owner = ownership::sole_user(self.pod);
            let private = owner.or(ownership::fs_group(self.pod)).map(|_| 0o600);
            self.add(&request.path, tokens.get(self.pod, request).await?.into_bytes(), private)?
                .owner = owner;
        }
        Ok(())
    }

    async fn data(
        &mut self,
        kind: DataKind,
        name: &str,
        items: Option<&[KeyToPath]>,
        optional: Option<bool>,
    ) -> Result<(), Fault> {
        let Some(data) = self.pod.inputs.get(kind, name, optional).await? else { return Ok(()) };
        let items = items.unwrap_or_default();
        if items.is_empty() {
            for (key, value) in data.values.iter().chain(&data.binary) {
                self.add(key, value.clone(), None)?;
            }
        }
        for item in items {
            match data.values.get(&item.key).or(data.binary.get(&item.key)) {
                Some(value) => drop(self.add(&item.path, value.clone(), item.mode)?),
                None if optional == Some(true) => {}
                None => return Err(self.pod.inputs.missing_key(kind, name, &item.key, &data)),
            }
        }
        Ok(())
    }

    fn downward(&mut self, items: Option<&[DownwardAPIVolumeFile]>) -> Result<(), Fault> {
        for item in items.unwrap_or_default() {
            let text = match (&item.field_ref, &item.resource_field_ref) {
                (Some(field), _) => downward::field(&Facts::of(self.pod), &field.field_path)?,
                (_, Some(field)) => downward::resource(&Facts::of(self.pod), field, "")?,
                _ => continue,
            };
            self.add(&item.path, text.into_bytes(), item.mode)?;
        }
        Ok(())
    }

    fn add(&mut self, path: &str, bytes: Vec<u8>, mode: Option<i32>) -> Result<&mut File, Fault> {
        // The API server checks this too, but a node writes as root on no one's word.
        let parts = || Path::new(path).components().filter(|part| *part != Component::CurDir);
        let reserved = parts()
            .next()
            .is_none_or(|first| first.as_os_str().as_encoded_bytes().starts_with(b".."));
        if reserved || !parts().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Fault::new(
                Code::VolumeSetupFailed,
                format!("{path:?} is not a path inside the volume"),
            )
            .fix("give the item a relative path without '..'"));
        }
        self.room = self.room.checked_sub(bytes.len()).ok_or_else(|| {
            let summary =
                format!("a tenant's pod may have {} MiB of such files", TENANT_ROOM >> 20);
            Fault::new(Code::VolumeSetupFailed, summary)
                .fix("put large files in an image or a claim")
        })?;
        let file = File {
            bytes,
            mode: mode.unwrap_or(self.default_mode).cast_unsigned() & 0o777,
            owner: None,
        };
        Ok(self.files.entry(parts().collect()).insert_entry(file).into_mut())
    }
}
