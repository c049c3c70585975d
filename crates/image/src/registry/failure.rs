//! What a failed request means to the user, and whether trying again could help.

use std::error::Error;
use std::io;
use std::time::Duration;

use berth_fault::{Code, Fault, chain};
use reqwest::header::RETRY_AFTER;
use reqwest::{Response, StatusCode};
use serde::Deserialize;

use super::Endpoint;
use super::client::{CERTS_D, Unanswered};
use super::keychain::Credential;
use crate::{Progress, PullOptions, Reference, limits};

/// The wait before the first retry. Each one after it waits twice as long.
const FIRST_WAIT: Duration = Duration::from_millis(250);
const RETRIES: u32 = 4;
/// A mirror gets fewer, since another endpoint is waiting.
const MIRROR_RETRIES: u32 = 1;
/// The longest `Retry-After` that a pull sits out. Beyond it, the pod's own back-off does better.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

pub struct Failure {
    pub fault: Fault,
    /// The least time to wait before another try, or `None` if it would fail the same way.
    pub retry_after: Option<Duration>,
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self { fault, retry_after: None }
    }
}

impl Failure {
    pub fn passing(fault: Fault) -> Self {
        Self { fault, retry_after: Some(Duration::ZERO) }
    }

    /// Waits for the next try at `endpoint`, or gives the fault if there is to be none.
    pub async fn wait_out(
        self,
        failures: &mut u32,
        endpoint: &Endpoint,
        options: &PullOptions,
    ) -> Result<(), Fault> {
        let retries = if endpoint.is_last { RETRIES } else { MIRROR_RETRIES };
        let Some(least) = self.retry_after.filter(|_| *failures < retries) else {
            return Err(self.fault);
        };
        options
            .report(Progress::Retrying { reason: Fault { fix: None, ..self.fault }.to_string() });
        // With jitter, so that the nodes of a cluster do not all come back at once.
        let [jitter] = berth_state::random();
        let wait = FIRST_WAIT * 2u32.pow(*failures) + Duration::from_millis(jitter.into());
        tokio::time::sleep(wait.max(least)).await;
        *failures += 1;
        Ok(())
    }

    /// `fault`, which passes if the status of `response` says so.
    pub fn of_status(fault: Fault, response: &Response) -> Self {
        Self { fault, retry_after: retry_after(response) }
    }

    pub fn of_unanswered(why: Unanswered, host: &str) -> Self {
        match why {
            Unanswered::Refused(fault) => fault.into(),
            Unanswered::Transport(error) => Self::of_transport(error, host),
        }
    }

    /// A request to `host` got no answer, or only part of one.
    pub fn of_transport(error: reqwest::Error, host: &str) -> Self {
        // The URL may be a signed one, after a redirect.
        let reached = error.url().map_or(host, |url| url.authority()).to_owned();
        let error = error.without_url();
        let unreachable = Fault::new(Code::RegistryUnreachable, format!("cannot reach {reached}"));
        let unreachable = unreachable.evidence(chain(&error));
        let fault = match tls_error(&error) {
            Some(tls @ rustls::Error::InvalidCertificate(_)) => {
                Fault::new(Code::RegistryUntrusted, format!("the certificate of {reached} is not trusted"))
                    .evidence(tls.to_string())
                    .fix(format!(
                        "put its CA in {CERTS_D}/{host}/ca.crt, or name it as `ca_file` in registries.yaml"
                    ))
            }
            Some(rustls::Error::InvalidMessage(_)) => unreachable.fix(format!(
                "if it speaks plain HTTP, list http://{reached} as its endpoint in registries.yaml"
            )),
            Some(_) => unreachable
                .fix("if it wants a client certificate, set `cert_file` and `key_file` in registries.yaml"),
            None if host == "localhost" => unreachable
                .fix("a localhost/ image comes from `berth image import`: import it, and do not pull it always"),
            None => {
                let fix = "check the name, this machine's DNS and route to it, and HTTPS_PROXY";
                return Self::passing(unreachable.fix(fix));
            }
        };
        fault.into()
    }

    /// The registry or its token service answered a request for `image` with an error.
    pub async fn of_response(
        response: Response,
        image: &Reference,
        credential: Option<&Credential>,
    ) -> Self {
        let (status, host) = (response.status(), response.url().authority().to_owned());
        let retry_after = retry_after(&response);
        let path = response.url().path().to_owned();
        let evidence = format!("{path} gave {status}{}", complaint(response).await);
        let fault = match (status, credential) {
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, Some(credential)) => Fault::new(
                Code::RegistryDenied,
                format!("{host} refused {credential:?} for {image}"),
            )
            .fix("check the image's name, and renew the pull secret or `docker login`"),
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, None) => Fault::new(
                Code::RegistryDenied,
                format!("{host} wants credentials for {image}"),
            )
            .fix(
                "check the image's name; if it is private, add imagePullSecrets or `docker login`",
            ),
            (StatusCode::NOT_FOUND, _) => Fault::new(
                Code::ImageNotFound,
                format!("{host} has no {image}"),
            )
            .fix("check the name and the tag, or bring a local image in with `berth image import`"),
            (StatusCode::TOO_MANY_REQUESTS, _) => {
                Fault::new(Code::RegistryUnreachable, format!("{host} is limiting pulls"))
                    .fix("wait, log in for a higher limit, or add a mirror to registries.yaml")
            }
            _ => Fault::new(Code::RegistryUnreachable, format!("{host} failed to serve {image}"))
                .fix("check that the registry, and any proxy before it, is healthy"),
        };
        Self { fault: fault.evidence(evidence), retry_after }
    }
}

fn retry_after(response: &Response) -> Option<Duration> {
    let (status, asked) = (response.status(), response.headers().get(RETRY_AFTER));
    let wait =
        Duration::from_secs(asked.and_then(|value| value.to_str().ok()?.parse().ok()).unwrap_or(0));
    let passing = status.is_server_error()
        || [StatusCode::TOO_MANY_REQUESTS, StatusCode::REQUEST_TIMEOUT].contains(&status);
    (passing && wait <= LONGEST_WAIT).then_some(wait)
}

/// Reads a response that is meant to be a small document.
pub async fn read_document(mut response: Response, host: &str) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    while let Some(chunk) =
        response.chunk().await.map_err(|error| Failure::of_transport(error, host))?
    {
        bytes.extend(chunk);
        if bytes.len() as u64 > limits::DOCUMENT_BYTES {
            let what = format!("a document from {host}");
            return Err(limits::exceeded(&what, limits::DOCUMENT_BYTES, "bytes").into());
        }
    }
    Ok(bytes)
}

/// The registry's own words for an error, cut to fit a status message.
async fn complaint(response: Response) -> String {
    #[derive(Deserialize)]
    struct Body {
        errors: Vec<Detail>,
    }
    #[derive(Deserialize)]
    struct Detail {
        message: String,
    }
    let bytes = read_document(response, "").await.unwrap_or_default();
    let body = serde_json::from_slice::<Body>(&bytes).ok();
    let Some(Detail { message }) = body.and_then(|body| body.errors.into_iter().next()) else {
        return String::new();
    };
    format!(": {}", message.chars().filter(|c| !c.is_control()).take(200).collect::<String>())
}

/// The TLS error among the causes of `error`.
pub fn tls_error<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    // `source` skips the error that an `io::Error` wraps.
    let cause = |&error: &&'a (dyn Error + 'static)| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    };
    std::iter::successors(Some(error), cause).find_map(|error| error.downcast_ref())
}
