//! Keeps a guest's requests away from the addresses that it may not dial.
//!
//! An address in a URL is judged before the request, and a name in the client's own resolver, so
//! that the answer that was judged is the one that is dialled.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use berth_fault::{Code, Fault};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, LOCATION};
use reqwest::{Method, Request, Response, Url};
use tokio::net::lookup_host;

use super::Endpoint;
use super::client::Unanswered;

/// Gives the name of the rule that bars a tenant from an address, or `None` if it may be dialled.
pub type Guest = Arc<dyn Fn(IpAddr) -> Option<&'static str> + Send + Sync>;

const BARRED: &str = "the tenant rule";
/// As many as reqwest follows.
const REDIRECTS: usize = 10;

#[derive(Clone)]
pub struct Guard {
    rule: Guest,
    /// The endpoint, if the operator named it.
    named: Option<Url>,
    /// The hosts of the operator's proxies.
    proxies: Vec<String>,
    lookup_timeout: Duration,
}

impl Guard {
    pub fn new(rule: Guest, endpoint: &Endpoint) -> Self {
        let named = endpoint.is_named.then(|| endpoint.url.clone());
        Self { rule, named, proxies: proxies(), lookup_timeout: endpoint.stall_timeout / 3 }
    }

    /// Follows redirects itself, because reqwest's redirect policy cannot wait for a lookup.
    pub async fn send(
        &self,
        client: &reqwest::Client,
        mut request: Request,
    ) -> Result<Response, Unanswered> {
        for _ in 0..=REDIRECTS {
            self.admit(request.url()).await.map_err(Unanswered::Refused)?;
            let copy = request.try_clone().expect("no request has a streamed body");
            let response = client.execute(copy).await.map_err(explain)?;
            if !redirect(&mut request, &response) {
                return Ok(response);
            }
        }
        let summary = format!("{} redirects too many times", request.url().authority());
        let fault = Fault::new(Code::RegistryUnreachable, summary);
        Err(Unanswered::Refused(fault.fix("check the server, and any proxy before it")))
    }

    /// Judges what the resolver will not.
    async fn admit(&self, url: &Url) -> Result<(), Fault> {
        if self.named.as_ref().is_some_and(|named| named.origin() == url.origin()) {
            return Ok(());
        }
        // The parser has brought every spelling of an address to the usual one.
        let host = url.host_str().unwrap_or_default();
        if let Ok(address) = host.trim_matches(['[', ']']).parse() {
            return self.judge(host, address);
        }
        // The resolver never sees a name that goes to a proxy, and lets the operator's names by
        // whatever the port.
        if self.proxies.is_empty() && !self.is_operators(host) {
            return Ok(());
        }
        match tokio::time::timeout(self.lookup_timeout, lookup_host((host, 0))).await {
            Ok(Ok(mut found)) => found.try_for_each(|address| self.judge(host, address.ip())),
            _ if self.is_operators(host) => {
                Err(Fault::new(Code::RegistryUnreachable, format!("cannot look up {host}"))
                    .fix("check this machine's DNS"))
            }
            // Behind a proxy, a machine often cannot look up outside names.
            _ => Ok(()),
        }
    }

    fn is_operators(&self, host: &str) -> bool {
        let named = self.named.as_ref().and_then(Url::host_str);
        let mut hosts = self.proxies.iter().map(String::as_str).chain(named);
        hosts.any(|known| known.eq_ignore_ascii_case(host))
    }

    fn judge(&self, host: &str, address: IpAddr) -> Result<(), Fault> {
        let address = address.to_canonical();
        // Linux takes the unspecified address to mean loopback.
        let reached = match address {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            other => other,
        };
        let Some(rule) = (self.rule)(address).or_else(|| (self.rule)(reached)) else {
            return Ok(());
        };
        Err(Fault::new(Code::RegistryDenied, format!("{BARRED} {rule} bars {address}"))
            .evidence(format!("the pull led to {host}"))
            .fix("pull from elsewhere, or ask the operator for a mirror in registries.yaml"))
    }
}

impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = self.clone();
        Box::pin(async move {
            let host = name.as_str();
            let found: Vec<SocketAddr> = lookup_host((host, 0)).await?.collect();
            if !guard.is_operators(host) {
                found.iter().try_for_each(|address| guard.judge(host, address.ip()))?;
            }
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

/// Whether `fault` is a guard's, which no other credential would change.
pub fn is_barred(fault: &Fault) -> bool {
    fault.summary.starts_with(BARRED)
}

/// Finds the resolver's fault among the causes of `error`.
fn explain(error: reqwest::Error) -> Unanswered {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    let fault = causes.find_map(|cause| cause.downcast_ref::<Fault>()).cloned();
    fault.map_or(Unanswered::Transport(error), Unanswered::Refused)
}

/// Points `request` where `response` redirects it, and says whether it does.
fn redirect(request: &mut Request, response: &Response) -> bool {
    let location = response.headers().get(LOCATION);
    let next =
        location.and_then(|to| response.url().join(str::from_utf8(to.as_bytes()).ok()?).ok());
    let (Some(next), status @ (301..=303 | 307 | 308)) = (next, response.status().as_u16()) else {
        return false;
    };
    if status <= 303 {
        *request.method_mut() = Method::GET;
        *request.body_mut() = None;
        request.headers_mut().remove(CONTENT_TYPE);
    }
    if next.origin() != request.url().origin() {
        request.headers_mut().remove(AUTHORIZATION);
    }
    *request.url_mut() = next;
    true
}

/// The hosts in the variables that reqwest takes its proxies from.
fn proxies() -> Vec<String> {
    let host = |variable| {
        let value = std::env::var(variable).ok()?;
        let address = value.split_once("://").map_or(&*value, |(_, rest)| rest);
        Url::parse(&format!("http://{address}")).ok()?.host_str().map(String::from)
    };
    ["ALL_PROXY", "all_proxy", "HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy"]
        .into_iter()
        .filter_map(host)
        .collect()
}
