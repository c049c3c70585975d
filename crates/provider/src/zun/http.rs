//! Requests to OpenStack's services, and which failures are worth another try.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Certificate, Client, Identity, RequestBuilder, StatusCode, Url, redirect};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Settings;

const TIMEOUT: Duration = Duration::from_secs(60);
const PAUSES: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_millis(600), Duration::from_millis(1800)];
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const LARGEST_ANSWER: usize = 64 << 20;

pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    url: Url,
    body: Vec<u8>,
}

pub fn client(settings: &Settings) -> Result<Client, Fault> {
    let read = |file: &Path| {
        std::fs::read(file).map_err(|error| format!("cannot read {}: {error}", file.display()))
    };
    let build = || -> Result<Client, Box<dyn Error>> {
        let mut builder = Client::builder()
            .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(TIMEOUT / 6)
            .timeout(TIMEOUT)
            // A token or a password would go along.
            .redirect(redirect::Policy::none())
            .tls_danger_accept_invalid_certs(settings.is_insecure);
        if let Some(file) = &settings.authority {
            let bundle = Certificate::from_pem_bundle(&read(file)?)?;
            if bundle.is_empty() {
                return Err(format!("{} holds no PEM certificate", file.display()).into());
            }
            builder = builder.tls_certs_only(bundle);
        }
        if !settings.identity.is_empty() {
            let parts: Result<Vec<_>, _> = settings.identity.iter().map(|it| read(it)).collect();
            builder = builder.identity(Identity::from_pem(&parts?.join(&b'\n'))?);
        }
        Ok(builder.build()?)
    };
    build().map_err(|error| {
        Fault::new(Code::ProviderLoginFailed, "cannot set up TLS for the cloud")
            .caused_by(&*error)
            .fix(format!("correct cacert, cert or key in {}", settings.origin))
    })
}

/// `base` with more segments, each of which stays one whatever it holds.
pub fn beneath(base: &Url, segments: &[&str]) -> Url {
    let mut url = base.clone();
    if let Ok(mut path) = url.path_segments_mut() {
        path.pop_if_empty().extend(segments);
    }
    url
}

/// For a request that does no harm if it is carried out twice.
pub async fn send_repeatedly(request: impl Fn() -> RequestBuilder) -> Result<Answer, Fault> {
    for pause in PAUSES {
        let asked = match send(request()).await {
            Ok(answer) if !answer.is_passing() => return Ok(answer),
            Ok(answer) => answer.header(RETRY_AFTER.as_str()).and_then(|text| text.parse().ok()),
            Err(_) => None,
        };
        tokio::time::sleep(asked.map_or(pause, Duration::from_secs).min(LONGEST_PAUSE)).await;
    }
    send(request()).await
}

pub async fn send(request: RequestBuilder) -> Result<Answer, Fault> {
    let unreachable = |error: reqwest::Error| {
        let origin =
            error.url().map_or("the cloud".into(), |url| url.origin().ascii_serialization());
        Fault::new(Code::ProviderUnavailable, format!("cannot reach {origin}"))
            .caused_by(&error.without_url())
            .fix("check the cloud's address and certificate, and that the service is up")
    };
    let mut response = request.send().await.map_err(unreachable)?;
    let (status, headers) = (response.status(), response.headers().clone());
    let mut answer = Answer { status, headers, url: response.url().clone(), body: Vec::new() };
    while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
        answer.body.extend(chunk);
        if answer.body.len() > LARGEST_ANSWER {
            let summary =
                format!("{} answers with over {} MiB", answer.place(), LARGEST_ANSWER >> 20);
            return Err(Fault::new(Code::ProviderUnavailable, summary));
        }
    }
    Ok(answer)
}

impl Answer {
    /// Whether the same request may well succeed later.
    pub fn is_passing(&self) -> bool {
        matches!(self.status.as_u16(), 408 | 429 | 500 | 502..=504)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The body of a success. `what` is what a failure failed to do.
    pub fn read<T: DeserializeOwned>(&self, what: &str) -> Result<T, Fault> {
        if !self.status.is_success() {
            return Err(self.failure(what));
        }
        serde_json::from_slice(&self.body).or_fault(Code::ProviderUnavailable, || {
            format!("cannot {what}: the answer of {} is not OpenStack's", self.place())
        })
    }

    pub fn failure(&self, what: &str) -> Fault {
        let (code, fix) = match self.status.as_u16() {
            401 | 403 => {
                (Code::ProviderLoginFailed, "check the credentials, and their roles in the project")
            }
            _ => (Code::ProviderUnavailable, "check the service's address, and its log"),
        };
        let evidence = format!("{} answered {}", self.place(), self.complaint());
        Fault::new(code, format!("cannot {what}")).evidence(evidence).fix(fix)
    }

    /// The status, and the service's own words.
    pub fn complaint(&self) -> String {
        let body: Value = serde_json::from_slice(&self.body).unwrap_or_default();
        let places = ["/errors/0/detail", "/error/message", "/NeutronError/message"];
        let words = places.into_iter().filter_map(|place| body.pointer(place)?.as_str());
        match words.into_iter().find(|words| !words.is_empty()) {
            Some(words) => format!("{}: {}", self.status, words.trim_end_matches('.')),
            None => self.status.to_string(),
        }
    }

    fn place(&self) -> String {
        self.url.origin().ascii_serialization() + self.url.path()
    }
}
