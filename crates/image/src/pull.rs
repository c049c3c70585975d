//! Pulling: choose an endpoint and credentials, then stream each missing layer into the store.

use std::collections::HashSet;
use std::sync::Arc;

use berth_fault::{Code, Fault};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::bridge::{blocking, pipe};
use crate::layer::{Expected, PARALLEL};
use crate::manifest::{self, Configuration, Descriptor, Document, Manifest};
use crate::registry::{Endpoint, Session, is_barred};
use crate::store::{Naming, Work};
use crate::{Digest, DiskCheck, Guest, Image, Keychain, Reference, Registries, Store, limits};

#[derive(Clone, Default)]
pub struct PullOptions {
    pub keychain: Keychain,
    pub registries: Registries,
    /// If set, a name that stands for a URL is downloaded as a disk, which must pass this.
    pub disks: Option<DiskCheck>,
    /// Called on the pull's own task, so it must not block.
    pub progress: Option<Arc<dyn Fn(Progress) + Send + Sync>>,
    /// Set for a tenant that the operator does not trust. It dials no barred address, and gets
    /// neither the operator's logins nor other tenants' layers. `keychain` must be its own.
    pub guest: Option<Guest>,
}

/// A step of a pull. A layer goes by its digest in the manifest, and sizes are compressed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The store has the layer already.
    Present {
        layer: Digest,
    },
    Downloading {
        layer: Digest,
        done: u64,
        total: u64,
    },
    /// The layer is verified and in the store.
    Stored {
        layer: Digest,
    },
    /// A request failed and will be tried again, here or at the next endpoint.
    Retrying {
        reason: String,
    },
}

impl PullOptions {
    pub(crate) fn report(&self, progress: Progress) {
        if let Some(report) = &self.progress {
            report(progress);
        }
    }

    /// Tries each mirror, and then the last endpoint, whose fault tells of theirs. But if that
    /// one is out of reach, as on a closed network, a mirror's image for another CPU is the news.
    pub(crate) async fn first_of<F: Future<Output = Result<Image, Fault>>>(
        &self,
        (mirrors, last): (Vec<Endpoint>, Endpoint),
        attempt: impl Fn(Endpoint) -> F,
    ) -> Result<Image, Fault> {
        // A mirror's login too may open private repositories, and a guest chooses the repository.
        let attempt = |endpoint: Endpoint| match self.guest {
            Some(_) => attempt(Endpoint { credential: None, ..endpoint }),
            None => attempt(endpoint),
        };
        let (mut evidence, mut foreign) = (Vec::new(), None);
        for mirror in mirrors {
            let host = mirror.host.clone();
            match attempt(mirror).await {
                Err(fault) if fault.code != Code::StateUnusable => {
                    let reason = format!("mirror {host}: {}", fault.summary);
                    self.report(Progress::Retrying { reason: reason.clone() });
                    evidence.push(reason);
                    if fault.code == Code::WrongArchitectureImage {
                        foreign = Some(fault.evidence(format!("it came from the mirror {host}")));
                    }
                }
                outcome => return outcome,
            }
        }
        attempt(last).await.map_err(|fault| match foreign {
            Some(foreign) if fault.code == Code::RegistryUnreachable => {
                foreign.evidence(fault.summary)
            }
            _ => evidence.into_iter().fold(fault, Fault::evidence),
        })
    }
}

impl Store {
    /// Asks the registry what `reference` means now, fetches what the store lacks of it, and records
    /// the name for `tenant`. Dropping the future stops the pull and keeps the finished layers.
    pub async fn pull(
        &self,
        tenant: &str,
        reference: &Reference,
        options: &PullOptions,
    ) -> Result<Image, Fault> {
        if let Some(check) = options.disks
            && let Some(origin) = options.registries.disk_origin(reference)?
        {
            return self.download(tenant, reference, origin, options, check).await;
        }
        let pull = Pull { store: self, tenant, reference, options };
        options
            .first_of(options.registries.endpoints(reference)?, |endpoint| pull.at(endpoint))
            .await
    }
}

struct Pull<'a> {
    store: &'a Store,
    tenant: &'a str,
    reference: &'a Reference,
    options: &'a PullOptions,
}

impl Pull<'_> {
    /// Pulls from one endpoint, trying each matching credential and then none.
    async fn at(&self, endpoint: Endpoint) -> Result<Image, Fault> {
        // Matched by the endpoint's own host: a mirror never sees another registry's password.
        let found = self.options.keychain.find(&endpoint.host, &endpoint.repository).await;
        let credentials = found.credentials.into_iter().chain(endpoint.credential.clone());
        let mut session = Session::open(&endpoint, self.reference, self.options).await?;
        let mut refusal = None;
        for credential in credentials.map(Some).chain([None]) {
            session.act_as(credential);
            match self.resolve(&session).await {
                Ok((digest, manifest)) => return self.fetch(&session, digest, manifest).await,
                Err(fault) if is_barred(&fault) => return Err(fault),
                // Some registries hide what a user may not read.
                Err(fault) if fault.code == Code::ImageNotFound => {
                    refusal =
                        refusal.filter(|first: &Fault| first.code == fault.code).or(Some(fault));
                }
                Err(fault) if fault.code == Code::RegistryDenied => {
                    refusal = refusal.or(Some(fault))
                }
                Err(fault) => return Err(fault),
            }
        }
        let refusal = refusal.expect("there is always the anonymous attempt");
        Err(found.problems.into_iter().fold(refusal, Fault::evidence))
    }

    /// The digest that the reference leads to, and the manifest for this machine beneath it.
    async fn resolve(&self, session: &Session<'_>) -> Result<(Digest, Manifest), Fault> {
        let mut bytes = session.manifest(self.reference.digest()).await?;
        let top = Digest::of(&bytes);
        for _ in 0..=limits::INDEX_DEPTH {
            let next = match Document::parse(&bytes)? {
                Document::Manifest(manifest) => return Ok((top, manifest)),
                Document::Index(index) => manifest::select(&index)?.digest,
            };
            bytes = session.manifest(Some(next)).await?;
        }
        Err(limits::exceeded("the image", limits::INDEX_DEPTH, "nested indexes"))
    }

    async fn fetch(
        &self,
        session: &Session<'_>,
        digest: Digest,
        manifest: Manifest,
    ) -> Result<Image, Fault> {
        let bytes = session.configuration(manifest.config.digest).await?;
        let configuration = Configuration::parse(&bytes, manifest.layers.len())?;
        let (store, diff_ids) = (self.store.clone(), configuration.diff_ids.clone());
        let work = blocking(move || {
            let work = Work::begin(&store)?;
            work.pin(&diff_ids).map(|()| Arc::new(work))
        })
        .await?;

        let (store, tenant) = (self.store.clone(), self.tenant.to_owned());
        let known = match self.options.guest {
            Some(_) => Some(blocking(move || store.layers_of(&tenant)).await?),
            None => None,
        };

        let mut seen = HashSet::new();
        let layers: Vec<_> = (manifest.layers.iter().zip(&configuration.diff_ids))
            .filter(|(_, diff_id)| seen.insert(**diff_id))
            .map(|(blob, &diff_id)| {
                // A diff ID is no proof of having the layer, so a guest must show the bytes.
                let may_reuse = known.as_ref().is_none_or(|known| known.contains(&diff_id));
                self.fetch_layer(session, &work, blob, diff_id, may_reuse)
            })
            .collect();
        stream::iter(layers).buffer_unordered(PARALLEL).try_collect::<()>().await?;

        let (reference, tenant) = (self.reference.clone(), Some(self.tenant.into()));
        let naming = Naming { reference, tenant, manifest: Some(digest) };
        blocking(move || work.add_image(&configuration, naming)).await
    }

    async fn fetch_layer(
        &self,
        session: &Session<'_>,
        work: &Arc<Work>,
        blob: &Descriptor,
        diff_id: Digest,
        may_reuse: bool,
    ) -> Result<(), Fault> {
        let layer = blob.digest;
        // Replicas that start together download once. The host is in the key so that a slow
        // registry holds up no pull from another. A guest takes no turn: it would download
        // anyway, and could stall to hold up other tenants.
        let _turn = match self.options.guest {
            Some(_) => None,
            None => Some(self.store.turn(format!("{} {diff_id}", session.host())).await),
        };
        if may_reuse && self.store.has_layer(diff_id) {
            self.options.report(Progress::Present { layer });
            return Ok(());
        }
        if blob.size > limits::LAYER_BYTES {
            return Err(limits::exceeded("a layer", limits::LAYER_BYTES, "bytes"));
        }

        // When this future is dropped the channel closes, and the unpacker meets a layer cut short.
        let (sender, reader) = pipe();
        let work = work.clone();
        let unpack =
            blocking(move || work.add_layer(reader, Expected { blob: Some(layer), diff_id }));
        let (downloaded, unpacked) = tokio::join!(session.download(blob, sender), unpack);
        downloaded.and(unpacked)?;
        self.options.report(Progress::Stored { layer });
        Ok(())
    }
}
