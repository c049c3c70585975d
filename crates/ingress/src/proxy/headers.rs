//! What changes in a message's head as it passes through.

use hyper::body::Body;
use hyper::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, HOST, HeaderName, HeaderValue, PROXY_AUTHENTICATE,
    PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use hyper::http::uri::Authority;
use hyper::{HeaderMap, Request, Response, StatusCode, Uri, Version};

use super::{Peer, Refusal};

/// The host that is asked for, with its port. It is empty if an HTTP/1.0 client names none.
pub fn host<B>(request: &Request<B>) -> Result<String, Refusal> {
    let written: Vec<_> = request.headers().get_all(HOST).iter().collect();
    let authority = match (request.uri().authority(), &written[..]) {
        (Some(authority), _) => Some(authority.clone()),
        (None, [host]) => Authority::try_from(host.as_bytes()).ok(),
        (None, []) if request.version() == Version::HTTP_10 => return Ok(String::new()),
        _ => None,
    };
    let host = authority.map(|authority| authority.to_string()).filter(|host| !host.contains('@'));
    host.ok_or_else(|| (StatusCode::BAD_REQUEST, "a request needs one valid Host header".into()))
}

/// Makes it an HTTP/1.1 request for a backend, and says whether it asks for an upgrade.
pub fn pass_request(request: &mut Request<impl Body>, host: &str, peer: Peer) -> bool {
    let version = std::mem::replace(request.version_mut(), Version::HTTP_11);
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let has_body = !request.body().is_end_stream();
    let headers = request.headers_mut();

    // After h2c, the client could ask the backend for paths that no rule exposes.
    let is_upgrade = version == Version::HTTP_11
        && tokens(headers, CONNECTION).any(|token| token == "upgrade")
        && tokens(headers, UPGRADE).next().is_some()
        && tokens(headers, UPGRADE).all(|protocol| !protocol.starts_with("h2"));
    remove_hop_by_hop(headers, is_upgrade);
    // hyper has said "continue" by the time that it reads the body.
    headers.remove(EXPECT);
    if has_body && !headers.contains_key(CONTENT_LENGTH) {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    // HTTP/2 may send each cookie apart, and HTTP/1.1 may not.
    let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }

    // This is the edge, so nothing that a client says of itself is believed.
    for name in headers.keys().filter(|name| is_claim(name)).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
    let (scheme, usual_port) = if peer.is_secure { ("https", "443") } else { ("http", "80") };
    let port = host.rsplit_once(':').map(|(_, port)| port);
    let address = peer.address.to_string();
    for (name, value) in [
        ("host", host),
        ("x-forwarded-host", host),
        ("x-forwarded-port", port.filter(|port| port.parse::<u16>().is_ok()).unwrap_or(usual_port)),
        ("x-forwarded-proto", scheme),
        ("x-forwarded-for", address.as_str()),
        ("x-real-ip", address.as_str()),
    ] {
        headers.insert(name, value.parse().expect("an authority or an address is a valid value"));
    }
    is_upgrade
}

/// Many frameworks cannot tell an underscore from a hyphen.
fn is_claim(name: &HeaderName) -> bool {
    let name = name.as_str().replace('_', "-");
    name.starts_with("x-forwarded-") || name == "x-real-ip" || name == "forwarded"
}

pub fn pass_response<B>(response: &mut Response<B>) {
    *response.version_mut() = Version::HTTP_11;
    let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    remove_hop_by_hop(response.headers_mut(), is_upgrade);
}

/// An ExternalName may lead back here. RFC 8586's header counts how often it has.
pub fn count_lap(headers: &mut HeaderMap) -> Result<(), Refusal> {
    const LAPS: HeaderName = HeaderName::from_static("cdn-loop");
    if tokens(headers, LAPS).filter(|proxy| proxy == "berth").count() >= 4 {
        return Err((StatusCode::LOOP_DETECTED, "an ExternalName leads back to this proxy".into()));
    }
    headers.append(LAPS, HeaderValue::from_static("berth"));
    Ok(())
}

fn remove_hop_by_hop(headers: &mut HeaderMap, is_upgrade: bool) {
    // Two ways to find a body's end would let a client and a backend disagree on it.
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    let named: Vec<_> = tokens(headers, CONNECTION).filter(|name| name != "upgrade").collect();
    for name in named.iter().map(String::as_str).chain(["keep-alive", "proxy-connection"]) {
        headers.remove(name);
    }
    for name in [CONNECTION, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING] {
        headers.remove(name);
    }
    match is_upgrade {
        true => headers.insert(CONNECTION, HeaderValue::from_static("Upgrade")),
        false => headers.remove(UPGRADE),
    };
}

/// The members of a list, in lower case.
fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = String> {
    let lists = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(|token| token.trim().to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(target: &str, headers: &[&str], body: &str) -> Request<String> {
        let pairs = headers.iter().map(|line| line.split_once(": ").unwrap());
        let head = pairs.fold(Request::get(target), |head, (name, value)| head.header(name, value));
        head.body(body.into()).unwrap()
    }

    /// The target, and then the headers by name.
    fn passed(mut request: Request<String>) -> Vec<String> {
        let host = host(&request).unwrap();
        pass_request(&mut request, &host, Peer { address: [192, 0, 2, 1].into(), is_secure: true });
        let headers = request.headers().iter();
        let mut lines: Vec<_> =
            headers.map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect();
        lines.push(request.uri().to_string());
        lines.sort();
        lines
    }

    #[test]
    fn a_backend_hears_who_asked_and_nothing_of_the_hop() {
        let headers = [
            "Host: other.test",
            "Connection: keep-alive, X-Hop, X-Forwarded-For",
            "X-Hop: 1",
            "Keep-Alive: 5",
            "X-Forwarded-For: 127.0.0.1",
            "X_Forwarded_User: root",
            "Forwarded: for=127.0.0.1",
            "Cookie: a=1",
            "Cookie: b=2",
            "Transfer-Encoding: chunked",
            "Content-Length: 1",
        ];
        assert_eq!(
            passed(request("https://a.test:8443/x?y", &headers, "body")),
            [
                "/x?y",
                "cookie: a=1; b=2",
                "host: a.test:8443",
                "transfer-encoding: chunked",
                "x-forwarded-for: 192.0.2.1",
                "x-forwarded-host: a.test:8443",
                "x-forwarded-port: 8443",
                "x-forwarded-proto: https",
                "x-real-ip: 192.0.2.1",
            ]
        );
    }

    #[test]
    fn any_upgrade_passes_but_that_to_http2() {
        let offer = |upgrade| {
            let head = ["Host: a", "Connection: keep-alive, Upgrade", upgrade];
            passed(request("/", &head, ""))[1..4].join(", ")
        };
        assert_eq!(offer("Upgrade: SPDY/3.1"), "connection: Upgrade, host: a, upgrade: SPDY/3.1");
        assert!(!offer("Upgrade: websocket, H2C").contains("upgrade"));
    }

    #[test]
    fn a_request_has_one_plain_host() {
        for headers in [&[][..], &["Host: a", "Host: b"], &["Host: a@b"], &["Host: a/b"]] {
            assert!(host(&request("/", headers, "")).is_err(), "{headers:?}");
        }
    }

    #[test]
    fn a_loop_ends() {
        let mut headers = HeaderMap::new();
        assert_eq!((0..9).take_while(|_| count_lap(&mut headers).is_ok()).count(), 4);
    }
}
