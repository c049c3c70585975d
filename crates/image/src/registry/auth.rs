//! Answering a registry's challenge, with a password or with a token from its token service.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use berth_fault::{Code, Fault};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Response, Url};
use serde::Deserialize;

use super::client::Client;
use super::failure::{Failure, read_document};
use super::keychain::Credential;
use crate::Reference;

pub enum Challenge {
    Basic,
    Bearer { realm: Url, service: Option<String>, scope: Option<String> },
}

/// Who asks for what.
pub struct Applicant<'a> {
    pub client: &'a Client,
    pub image: &'a Reference,
    pub repository: &'a str,
    pub credential: Option<&'a Credential>,
}

impl Challenge {
    /// The challenge in a 401, preferring a token to a password.
    pub fn of(response: &Response) -> Option<Self> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE).iter();
        let challenges: Vec<_> = headers
            .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
            .flatten()
            .collect();
        let with_scheme =
            |scheme| challenges.iter().find(|it| it.scheme.eq_ignore_ascii_case(scheme));
        let Some(bearer) = with_scheme("bearer") else {
            return with_scheme("basic").map(|_| Self::Basic);
        };
        let parameter = |name| {
            let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let realm = response.url().join(&parameter("realm")?).ok()?;
        Some(Self::Bearer { realm, service: parameter("service"), scope: parameter("scope") })
    }

    /// The `Authorization` to send to `registry`, or `None` if the applicant has nothing that fits.
    pub async fn answer(
        self,
        registry: &Url,
        applicant: &Applicant<'_>,
    ) -> Result<Option<HeaderValue>, Failure> {
        Ok(match (self, applicant.credential) {
            (_, Some(Credential::AccessToken(token))) => Some(header("Bearer", token)?),
            (Self::Basic, Some(Credential::Password { user, password })) => {
                Some(basic(user, password)?)
            }
            (Self::Basic, _) => None,
            (Self::Bearer { realm, .. }, Some(_))
                if registry.scheme() == "https" && realm.scheme() != "https" =>
            {
                let summary =
                    format!("{} wants credentials sent unencrypted", registry.authority());
                return Err(Fault::new(Code::RegistryDenied, summary)
                    .evidence(format!("its token service is {realm}"))
                    .fix("give the registry's token realm an https:// address")
                    .into());
            }
            (Self::Bearer { realm, service, scope }, _) => {
                Some(header("Bearer", &applicant.token(realm, service, scope).await?)?)
            }
        })
    }
}

impl Applicant<'_> {
    async fn token(
        &self,
        realm: Url,
        service: Option<String>,
        scope: Option<String>,
    ) -> Result<String, Failure> {
        #[derive(Default, Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let scope = scope.unwrap_or_else(|| format!("repository:{}:pull", self.repository));
        let mut url = realm.clone();
        url.query_pairs_mut()
            .extend_pairs(service.iter().map(|service| ("service", service)))
            .extend_pairs(scope.split(' ').map(|scope| ("scope", scope)));
        let request = match self.credential {
            Some(Credential::RefreshToken(token)) => {
                // A form is written as a query is.
                let grant = [
                    ("grant_type", "refresh_token"),
                    ("client_id", "berth"),
                    ("refresh_token", token),
                ];
                url.query_pairs_mut().extend_pairs(grant);
                (self.client.post(realm.clone()))
                    .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                    .body(url.query().unwrap_or_default().to_owned())
            }
            Some(Credential::Password { user, password }) => {
                self.client.get(url).header(AUTHORIZATION, basic(user, password)?)
            }
            _ => self.client.get(url),
        };
        let host = realm.authority();
        let response =
            self.client.send(request).await.map_err(|why| Failure::of_unanswered(why, host))?;
        if !response.status().is_success() {
            // OAuth reports a bad grant as a bad request.
            let bad_grant = response.status() == reqwest::StatusCode::BAD_REQUEST;
            let mut failure = Failure::of_response(response, self.image, self.credential).await;
            if bad_grant {
                failure.fault.code = Code::RegistryDenied;
            }
            return Err(failure);
        }
        let grant: Grant =
            serde_json::from_slice(&read_document(response, host).await?).unwrap_or_default();
        [grant.token, grant.access_token]
            .into_iter()
            .flatten()
            .find(|token| !token.is_empty())
            .ok_or_else(|| {
                Fault::new(
                    Code::RegistryDenied,
                    format!("the token service at {host} gave no token"),
                )
                .fix("check the registry's token realm, and any proxy before it")
                .into()
            })
    }
}

fn basic(user: &str, password: &str) -> Result<HeaderValue, Fault> {
    header("Basic", &STANDARD.encode(format!("{user}:{password}")))
}

fn header(scheme: &str, secret: &str) -> Result<HeaderValue, Fault> {
    let mut value = HeaderValue::try_from(format!("{scheme} {secret}")).map_err(|_| {
        Fault::new(Code::RegistryDenied, "a registry token holds a control character")
            .fix("check the token for a stray line break")
    })?;
    value.set_sensitive(true);
    Ok(value)
}
