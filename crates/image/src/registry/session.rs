//! Requests for one repository at one endpoint: authorized, retried and resumed.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use berth_fault::Fault;
use bytes::Bytes;
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderValue, RANGE};
use reqwest::{Response, StatusCode, Url};
use tokio::sync::mpsc;

use super::Endpoint;
use super::auth::{Applicant, Challenge};
use super::client::{Client, Unanswered};
use super::failure::{Failure, read_document, tls_error};
use super::keychain::Credential;
use crate::digest::corrupt;
use crate::manifest::{self, Descriptor};
use crate::{Digest, Progress, PullOptions, Reference};

pub struct Session<'a> {
    endpoint: &'a Endpoint,
    image: &'a Reference,
    options: &'a PullOptions,
    client: Client,
    credential: Option<Credential>,
    /// The answer to the last challenge. A token may expire in the middle of a pull.
    authorization: Mutex<Option<HeaderValue>>,
    /// Set once a loopback registry turns out not to speak TLS.
    plain: AtomicBool,
}

impl<'a> Session<'a> {
    pub async fn open(
        endpoint: &'a Endpoint,
        image: &'a Reference,
        options: &'a PullOptions,
    ) -> Result<Self, Fault> {
        let client = Client::open(endpoint.clone(), options.guest.clone()).await?;
        let (authorization, plain) = Default::default();
        Ok(Self { endpoint, image, options, client, credential: None, authorization, plain })
    }

    pub fn host(&self) -> &str {
        &self.endpoint.host
    }

    pub fn act_as(&mut self, credential: Option<Credential>) {
        self.credential = credential;
        *self.authorization() = None;
    }

    /// The index or manifest with `digest`, or with none the one that the image's tag leads to.
    pub async fn manifest(&self, digest: Option<Digest>) -> Result<Vec<u8>, Fault> {
        let Some(digest) = digest else {
            return self
                .document(&format!("manifests/{}", self.image.tag().unwrap_or("latest")))
                .await;
        };
        let bytes = self.document(&format!("manifests/{digest}")).await?;
        digest.verify(Digest::of(&bytes), "the manifest").map(|()| bytes)
    }

    pub async fn configuration(&self, digest: Digest) -> Result<Vec<u8>, Fault> {
        let bytes = self.document(&format!("blobs/{digest}")).await?;
        digest.verify(Digest::of(&bytes), "the image's configuration").map(|()| bytes)
    }

    /// Sends a blob down `chunks`, picking up where a broken connection left off. It ends early,
    /// and well, if the receiver hangs up: that side knows why.
    pub async fn download(
        &self,
        blob: &Descriptor,
        chunks: mpsc::Sender<Bytes>,
    ) -> Result<(), Fault> {
        let (mut done, mut failures) = (0, 0);
        loop {
            let before = done;
            let Err(failure) = self.resume(blob, &mut done, &chunks).await else {
                return Ok(());
            };
            if done > before {
                failures = 0;
            }
            failure.wait_out(&mut failures, self.endpoint, self.options).await?;
        }
    }

    async fn resume(
        &self,
        blob: &Descriptor,
        done: &mut u64,
        chunks: &mpsc::Sender<Bytes>,
    ) -> Result<(), Failure> {
        let (layer, total) = (blob.digest, blob.size);
        self.options.report(Progress::Downloading { layer, done: *done, total });
        let mut response = self.get(&format!("blobs/{layer}"), *done).await?;
        // A server may ignore the range and start over.
        let mut position = if response.status() == StatusCode::PARTIAL_CONTENT { *done } else { 0 };
        let wrong_size = |found| {
            corrupt(format!("layer {} has the wrong size", layer.short()))
                .evidence(format!("the manifest says {total} bytes, {} sent {found}", self.host()))
        };
        if let Some(length) =
            response.content_length().map(|length| length.saturating_add(position))
            && length != total
        {
            return Err(wrong_size(length).into());
        }
        while *done < total {
            let chunk = response
                .chunk()
                .await
                .map_err(|error| Failure::of_transport(error, self.host()))?;
            let chunk = chunk.ok_or_else(|| Failure::passing(wrong_size(position)))?;
            position += chunk.len() as u64;
            if position > total {
                return Err(wrong_size(position).into());
            }
            if let Ok(fresh @ 1..) = usize::try_from(position.saturating_sub(*done)) {
                if chunks.send(chunk.slice(chunk.len() - fresh..)).await.is_err() {
                    break;
                }
                *done = position;
                self.options.report(Progress::Downloading { layer, done: position, total });
            }
        }
        Ok(())
    }

    async fn document(&self, path: &str) -> Result<Vec<u8>, Fault> {
        let mut failures = 0;
        loop {
            match async { read_document(self.get(path, 0).await?, self.host()).await }.await {
                Ok(bytes) => return Ok(bytes),
                Err(failure) => {
                    failure.wait_out(&mut failures, self.endpoint, self.options).await?
                }
            }
        }
    }

    /// One successful response, from byte `offset` on, answering a challenge if one comes.
    async fn get(&self, path: &str, offset: u64) -> Result<Response, Failure> {
        let credential = self.credential.as_ref();
        let mut response = self.send(path, offset).await?;
        // A challenge from wherever a redirect led is not the registry's, and gets no secret.
        if response.status() == StatusCode::UNAUTHORIZED
            && response.url().origin() == self.url(path).origin()
            && let Some(challenge) = Challenge::of(&response)
        {
            let (client, repository) = (&self.client, &self.endpoint.repository);
            let applicant = Applicant { client, image: self.image, repository, credential };
            if let Some(answer) = challenge.answer(&self.url(path), &applicant).await? {
                *self.authorization() = Some(answer);
                response = self.send(path, offset).await?;
            }
        }
        if !response.status().is_success() {
            return Err(Failure::of_response(response, self.image, credential).await);
        }
        Ok(response)
    }

    async fn send(&self, path: &str, offset: u64) -> Result<Response, Failure> {
        loop {
            let url = self.url(path);
            let may_go_plain = url.scheme() == "https" && self.endpoint.is_loopback();
            let mut request = self.client.get(url);
            if path.starts_with("manifests/") {
                request = request.header(ACCEPT, manifest::ACCEPT);
            }
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            if let Some(authorization) = self.authorization().clone() {
                request = request.header(AUTHORIZATION, authorization);
            }
            match self.client.send(request).await {
                Ok(response) => return Ok(response),
                Err(Unanswered::Transport(error)) if may_go_plain && self.lacks_tls(&error) => {
                    self.plain.store(true, Ordering::Relaxed);
                }
                Err(why) => return Err(Failure::of_unanswered(why, self.host())),
            }
        }
    }

    /// Whether a failure to connect suggests a server that speaks only plain HTTP.
    fn lacks_tls(&self, error: &reqwest::Error) -> bool {
        match tls_error(error) {
            Some(tls) => matches!(tls, rustls::Error::InvalidMessage(_)),
            // With no port in the name, plain HTTP is on another one.
            None => error.is_connect() && self.endpoint.url.port().is_none(),
        }
    }

    fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.url.clone();
        url.set_path(&format!("{}/{}/{path}", url.path(), self.endpoint.repository));
        if self.plain.load(Ordering::Relaxed) {
            _ = url.set_scheme("http");
        }
        // A mirror of several registries learns from this which one is meant.
        if self.host() != self.image.registry() {
            url.query_pairs_mut().append_pair("ns", self.image.registry());
        }
        url
    }

    fn authorization(&self) -> MutexGuard<'_, Option<HeaderValue>> {
        self.authorization.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
