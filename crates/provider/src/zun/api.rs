//! Zun's calls for capsules, at the newest microversion that both sides know.

use berth_fault::{Code, Fault};
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;
use serde_json::Value;

use super::Settings;
use super::capsule::Capsule;
use super::http::{Answer, beneath};
use super::keystone::Session;

#[cfg(test)]
mod tests;

/// Before it, a capsule has other names for its fields.
const OLDEST: u32 = 32;
/// It has all that a pod needs.
const NEWEST: u32 = 37;

pub struct Api {
    pub session: Session,
    base: Url,
    /// The N of 1.N.
    pub microversion: u32,
}

impl Api {
    pub async fn connect(settings: Settings) -> Result<Self, Fault> {
        let (given, session) = (settings.zun.clone(), Session::new(settings)?);
        let base = session.endpoint(&["container", "application-container"], given, "v1").await?;
        let answer = session.call(Method::GET, &beneath(&base, &[""]), None, None).await?;
        let theirs = answer.header("OpenStack-API-Maximum-Version");
        let theirs: u32 = (theirs.and_then(|text| text.strip_prefix("container 1.")?.parse().ok()))
            .ok_or_else(|| answer.failure("learn Zun's microversions"))?;
        if theirs < OLDEST {
            return Err(Fault::new(Code::ProviderUnavailable, "this Zun is too old")
                .evidence(format!("its newest microversion is 1.{theirs}"))
                .fix(format!("use a cloud whose Zun has 1.{OLDEST} or later")));
        }
        Ok(Self { session, base, microversion: theirs.min(NEWEST) })
    }

    /// All of the project's, oldest first.
    pub async fn list(&self) -> Result<Vec<Capsule>, Fault> {
        #[derive(Deserialize)]
        struct Page {
            capsules: Vec<Capsule>,
            next: Option<String>,
        }
        let (mut all, mut restarts) = (Vec::<Capsule>::new(), 0..5);
        loop {
            // `next` itself has the address that Zun believes it has, which a proxy can make wrong.
            let mut url = beneath(&self.base, &["capsules", ""]);
            let marker = all.last().map(|last| last.uuid.clone());
            if let Some(marker) = &marker {
                url.query_pairs_mut().append_pair("marker", marker);
            }
            let answer = self.call(Method::GET, &url, None).await?;
            // The marker's capsule has been deleted since.
            if answer.status == StatusCode::NOT_FOUND
                && restarts.next().is_some()
                && all.pop().is_some()
            {
                continue;
            }
            let Page { capsules, next } = answer.read("list Zun's capsules")?;
            all.extend(capsules);
            if next.is_none() || all.last().map(|last| &last.uuid) == marker.as_ref() {
                return Ok(all);
            }
        }
    }

    /// Whatever the answer is, the capsule may exist afterwards.
    pub async fn create(&self, template: &Value) -> Result<Answer, Fault> {
        self.call(Method::POST, &beneath(&self.base, &["capsules", ""]), Some(template)).await
    }

    /// It is listed until its host has removed it.
    pub async fn delete(&self, uuid: &str) -> Result<(), Fault> {
        let answer =
            self.call(Method::DELETE, &beneath(&self.base, &["capsules", uuid]), None).await?;
        match answer.status.is_success() || answer.status == StatusCode::NOT_FOUND {
            true => Ok(()),
            false => Err(answer.failure("delete a capsule")),
        }
    }

    async fn call(&self, method: Method, url: &Url, body: Option<&Value>) -> Result<Answer, Fault> {
        self.session.call(method, url, Some(self.microversion), body).await
    }
}
