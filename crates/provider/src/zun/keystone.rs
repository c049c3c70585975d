//! A Keystone login that renews itself, and the catalogue that comes with it.

use std::sync::Arc;
use std::time::Duration;

use berth_fault::{Code, Fault};
use jiff::Timestamp;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Method, StatusCode, Url};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Settings;
use super::http::{self, Answer, beneath};

/// A password that has become wrong is not tried more often, since that could lock the account.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(60);

pub struct Session {
    http: Client,
    settings: Settings,
    /// The last login, and until when it stands.
    login: Mutex<Option<(Instant, Attempt)>>,
}

type Attempt = Result<Arc<Login>, Fault>;

struct Login {
    secret: String,
    token: Token,
}

#[derive(Deserialize)]
struct Token {
    issued_at: Timestamp,
    expires_at: Timestamp,
    project: Project,
    #[serde(default)]
    catalog: Vec<Service>,
}

#[derive(Deserialize)]
struct Project {
    id: String,
}

#[derive(Deserialize)]
struct Service {
    #[serde(rename = "type")]
    kind: String,
    endpoints: Vec<Endpoint>,
}

#[derive(Deserialize)]
struct Endpoint {
    interface: String,
    region_id: Option<String>,
    url: String,
}

impl Session {
    pub fn new(settings: Settings) -> Result<Self, Fault> {
        Ok(Self { http: http::client(&settings)?, settings, login: Mutex::default() })
    }

    pub async fn project(&self) -> Result<String, Fault> {
        Ok(self.login(None).await?.token.project.id.clone())
    }

    /// The address of the service of one of those types, or `given`, ending in `version`.
    pub async fn endpoint(
        &self,
        kinds: &[&str],
        given: Option<Url>,
        version: &str,
    ) -> Result<Url, Fault> {
        let url = match given {
            Some(url) => url,
            None => self.listed(kinds).await?,
        };
        let has_version = url.path().trim_end_matches('/').rsplit('/').next() == Some(version);
        Ok(if has_version { url } else { beneath(&url, &[version]) })
    }

    async fn listed(&self, kinds: &[&str]) -> Result<Url, Fault> {
        let (login, Settings { interface, region, origin, .. }) =
            (self.login(None).await?, &self.settings);
        let services = login.token.catalog.iter().filter(|service| kinds.contains(&&*service.kind));
        let all: Vec<_> = services.flat_map(|service| &service.endpoints).collect();
        let fits = |it: &&&Endpoint| {
            it.interface == *interface && (region.is_none() || it.region_id == *region)
        };
        all.iter().find(fits).and_then(|endpoint| endpoint.url.parse().ok()).ok_or_else(|| {
            let word = |it: &&Endpoint| {
                format!("{} in {}", it.interface, it.region_id.as_deref().unwrap_or("no region"))
            };
            let region = region.as_ref().map(|region| format!(" in {region}")).unwrap_or_default();
            let summary = format!("the cloud has no {interface} {} service{region}", kinds[0]);
            Fault::new(Code::ProviderUnavailable, summary)
                .evidence(format!(
                    "its catalogue has [{}]",
                    Vec::from_iter(all.iter().map(word)).join(", ")
                ))
                .fix(format!("correct the region or the interface in {origin}"))
        })
    }

    /// A request with a `body` is sent once, since a failure does not show that it did nothing.
    pub async fn call(
        &self,
        method: Method,
        url: &Url,
        microversion: Option<u32>,
        body: Option<&Value>,
    ) -> Result<Answer, Fault> {
        let mut refused = None;
        loop {
            let login = self.login(refused.as_ref()).await?;
            let request = || {
                let request = self.http.request(method.clone(), url.clone());
                let request = request.header("X-Auth-Token", &login.secret);
                match microversion {
                    Some(minor) => {
                        request.header("OpenStack-API-Version", format!("container 1.{minor}"))
                    }
                    None => request,
                }
            };
            let answer = match body {
                Some(body) => http::send(with_json(request(), body)).await?,
                None => http::send_repeatedly(request).await?,
            };
            // A token can be revoked before its time.
            if answer.status != StatusCode::UNAUTHORIZED || refused.replace(login).is_some() {
                return Ok(answer);
            }
        }
    }

    /// The present login, unless that is `refused` or has had three quarters of its life.
    async fn login(&self, refused: Option<&Arc<Login>>) -> Attempt {
        let mut last = self.login.lock().await;
        if let Some((_, login)) = last.as_ref().filter(|(until, _)| *until > Instant::now())
            && !login.iter().zip(refused).any(|(login, refused)| Arc::ptr_eq(login, refused))
        {
            return login.clone();
        }
        let (began, login) = (Instant::now(), self.log_in().await.map(Arc::new));
        let until = match &login {
            // By Keystone's clock alone, from which ours may differ.
            Ok(login) => {
                let life = login.token.expires_at.duration_since(login.token.issued_at);
                began + Duration::try_from(life * 3 / 4).unwrap_or_default()
            }
            Err(fault) if fault.code == Code::ProviderLoginFailed => began + PAUSE_AFTER_REFUSAL,
            // Those who waited for this answer take it too.
            Err(_) => Instant::now() + Duration::from_secs(1),
        };
        last.insert((until, login)).1.clone()
    }

    async fn log_in(&self) -> Result<Login, Fault> {
        #[derive(Deserialize)]
        struct Body {
            token: Token,
        }
        let Settings { keystone, login, origin, .. } = &self.settings;
        let url = beneath(keystone, &["auth", "tokens"]);
        let answer =
            http::send_repeatedly(|| with_json(self.http.post(url.clone()), login)).await?;
        let Body { token } =
            answer.read("log in to Keystone").map_err(|fault| match fault.code {
                Code::ProviderLoginFailed => {
                    fault.fix(format!("correct the user, password, project or domains in {origin}"))
                }
                _ => fault,
            })?;
        let secret = answer.header("X-Subject-Token").map(String::from);
        let secret = secret.ok_or_else(|| answer.failure("find a token in Keystone's answer"))?;
        Ok(Login { secret, token })
    }
}

fn with_json(request: reqwest::RequestBuilder, body: &Value) -> reqwest::RequestBuilder {
    request.header(CONTENT_TYPE, "application/json").body(body.to_string())
}
