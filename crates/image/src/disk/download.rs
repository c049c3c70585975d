//! Downloading a disk: from each mirror and then its own URL, only if it has changed, and resumed.

use std::collections::HashMap;
use std::sync::Arc;

use berth_fault::{Code, Fault};
use bytes::Bytes;
use reqwest::header::{ETAG, IF_MODIFIED_SINCE, IF_NONE_MATCH, IF_RANGE, LAST_MODIFIED, RANGE};
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use tokio::sync::mpsc;

use super::{DiskCheck, Origin, Staged, too_large};
use crate::bridge::{blocking, pipe};
use crate::registry::client::{Client, Unanswered};
use crate::registry::{Credential, Endpoint, Failure};
use crate::store::Work;
use crate::{Digest, Image, Progress, PullOptions, Reference, Store, limits};

// Labels of a downloaded disk: the URL's digest, and the server's word for that state of the file.
const SOURCE: &str = "berth.disk.source";
const VERSION: &str = "berth.disk.version";

impl Store {
    pub(crate) async fn download(
        &self,
        tenant: &str,
        reference: &Reference,
        origin: Origin,
        options: &PullOptions,
        check: DiskCheck,
    ) -> Result<Image, Fault> {
        let stored = self.find(tenant, reference)?;
        let pinned = origin.digest.map(|digest| reference.at(digest).to_string());
        if let Some(image) =
            stored.clone().filter(|image| pinned.is_some() && image.repo_digest == pinned)
        {
            return Ok(image);
        }
        let (stored, digest) = (stored.filter(|_| pinned.is_none()), origin.digest);
        let stored = stored.as_ref();
        let attempt = |endpoint: Endpoint| async move {
            let client = Client::open(endpoint.clone(), options.guest.clone()).await?;
            let download = Download { endpoint: &endpoint, client, options, digest, check };
            download.run(self, tenant, reference, stored).await
        };
        options.first_of(options.registries.disk_endpoints(&origin), attempt).await
    }
}

struct Download<'a> {
    endpoint: &'a Endpoint,
    client: Client,
    options: &'a PullOptions,
    digest: Option<Digest>,
    check: DiskCheck,
}

impl Download<'_> {
    async fn run(
        &self,
        store: &Store,
        tenant: &str,
        reference: &Reference,
        stored: Option<&Image>,
    ) -> Result<Image, Fault> {
        let source = self.id().to_string();
        let labels = stored.and_then(|image| image.config.labels().as_ref());
        let known = labels.filter(|labels| labels.get(SOURCE) == Some(&source));
        let known = known.and_then(|labels| labels.get(VERSION));
        let response = self
            .get(&mut 0, |request| match known {
                Some(tag) if tag.ends_with('"') => request.header(IF_NONE_MATCH, tag),
                Some(date) => request.header(IF_MODIFIED_SINCE, date),
                None => request,
            })
            .await?;
        if let Some(image) = stored.filter(|_| response.status() == StatusCode::NOT_MODIFIED) {
            self.options.report(Progress::Present { layer: self.id() });
            return Ok(image.clone());
        }
        let mut labels = HashMap::from([(SOURCE.into(), source)]);
        labels.extend(version(&response).map(|version| (VERSION.into(), version)));

        let store = store.clone();
        let work = Arc::new(blocking(move || Work::begin(&store)).await?);
        let ((sender, reader), staging) = (pipe(), work.clone());
        // A broken download looks like a short file to the reader, so nothing is published until
        // both sides have succeeded.
        let staging = blocking(move || Staged::fill(reader, &staging));
        let (received, staged) = tokio::join!(self.receive(response, sender), staging);
        let staged = received.and(staged)?;
        let (digest, check) = (self.digest, self.check);
        let (reference, tenant) = (reference.clone(), Some(tenant.into()));
        let image = blocking(move || {
            staged.verify(digest, check)?;
            staged.publish(&work, reference, tenant, labels)
        });
        let image =
            image.await.map_err(|fault| fault.evidence(format!("from {}", self.shown())))?;
        self.options.report(Progress::Stored { layer: self.id() });
        Ok(image)
    }

    /// Sends the file down `chunks`. It ends early, and well, if the receiver hangs up.
    async fn receive(
        &self,
        mut response: Response,
        chunks: mpsc::Sender<Bytes>,
    ) -> Result<(), Fault> {
        let (version, total) = (version(&response), response.content_length().unwrap_or(0));
        if total > limits::DISK_BYTES {
            return Err(too_large());
        }
        let (mut done, mut failures) = (0, 0);
        loop {
            self.options.report(Progress::Downloading { layer: self.id(), done, total });
            let broken = match response.chunk().await {
                Ok(None) => return Ok(()),
                Ok(Some(chunk)) => {
                    (done, failures) = (done + chunk.len() as u64, 0);
                    match chunks.send(chunk).await {
                        Ok(()) => continue,
                        Err(_) => return Ok(()),
                    }
                }
                Err(error) => self.unreachable(error),
            };
            // Only a version shows that the rest belongs to the same file.
            let fault = broken.fault.clone().evidence(format!("after {done} bytes"));
            let Some(version) = &version else { return Err(fault) };
            broken.wait_out(&mut failures, self.endpoint, self.options).await?;
            let rest = |request: RequestBuilder| {
                request.header(RANGE, format!("bytes={done}-")).header(IF_RANGE, version)
            };
            response = self.get(&mut failures, rest).await?;
            if response.status() != StatusCode::PARTIAL_CONTENT {
                return Err(fault.evidence("the file has changed, or its server cannot resume"));
            }
        }
    }

    /// A response that is not an error, after as many tries as the endpoint is worth.
    async fn get(
        &self,
        failures: &mut u32,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Fault> {
        loop {
            let request = self.client.get(self.endpoint.url.clone());
            let request = match &self.endpoint.credential {
                Some(Credential::Password { user, password }) => {
                    request.basic_auth(user, Some(password))
                }
                Some(Credential::AccessToken(token)) => request.bearer_auth(token),
                _ => request,
            };
            let failure = match self.client.send(complete(request)).await {
                Ok(response) => match self.objection(&response) {
                    None => return Ok(response),
                    Some(failure) => failure,
                },
                Err(Unanswered::Refused(fault)) => return Err(fault),
                Err(Unanswered::Transport(error)) => self.unreachable(error),
            };
            failure.wait_out(failures, self.endpoint, self.options).await?;
        }
    }

    fn objection(&self, response: &Response) -> Option<Failure> {
        let status = response.status();
        let is_downgraded =
            (self.endpoint.url.scheme(), response.url().scheme()) == ("https", "http");
        let (evidence, fix) = match status.as_u16() {
            200 | 206 | 304 if is_downgraded && self.digest.is_none() => (
                "it redirects to plain HTTP".into(),
                "add the file's digest to the name, as in NAME@sha256:DIGEST",
            ),
            200 | 206 | 304 => return None,
            401 | 403 if self.options.guest.is_some() => {
                (status.to_string(), "use a disk that needs no login, or a containerDisk")
            }
            401 | 403 => (status.to_string(), "put a login under `configs` in registries.yaml"),
            404 | 410 => {
                (status.to_string(), "check the name: it is the disk's URL, less https://")
            }
            _ => (status.to_string(), "check that the server, and any proxy before it, is healthy"),
        };
        Some(Failure::of_status(self.fault().evidence(evidence).fix(fix), response))
    }

    fn unreachable(&self, error: reqwest::Error) -> Failure {
        let Failure { fault, retry_after } = Failure::of_transport(error, &self.endpoint.host);
        let evidence = [vec![fault.summary], fault.evidence].concat();
        Failure { fault: Fault { evidence, fix: fault.fix, ..self.fault() }, retry_after }
    }

    fn fault(&self) -> Fault {
        Fault::new(Code::VmDiskUnreachable, format!("cannot download {}", self.shown()))
    }

    /// The URL without its query, which may hold a token.
    fn shown(&self) -> Url {
        let mut url = self.endpoint.url.clone();
        url.set_query(None);
        url
    }

    fn id(&self) -> Digest {
        Digest::of(self.endpoint.url.as_str().as_bytes())
    }
}

/// A strong entity tag, or else the time of the last change.
fn version(response: &Response) -> Option<String> {
    let header = |name| response.headers().get(name)?.to_str().ok();
    let tag = header(ETAG).filter(|tag| tag.starts_with('"'));
    tag.or_else(|| header(LAST_MODIFIED)).map(String::from)
}
