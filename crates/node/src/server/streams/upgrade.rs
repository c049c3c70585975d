//! The HTTP handshake that picks a transport, and a protocol to speak over it.

use axum::extract::Request;
use axum::http::header::{self, HeaderName};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use crate::server::Refusal;

const SPDY_PROTOCOL: HeaderName = HeaderName::from_static("x-stream-protocol-version");

pub type Connection = TokioIo<Upgraded>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Spdy,
    WebSocket,
}

/// What an endpoint speaks over each transport.
pub struct Protocols {
    pub spdy: &'static [&'static str],
    pub websocket: &'static [&'static str],
}

pub struct Upgrade {
    pub transport: Transport,
    /// Empty for a client that names none, and so speaks the oldest.
    pub protocol: &'static str,
    answer: HeaderMap,
    connection: OnUpgrade,
}

impl Upgrade {
    /// Takes the first of the client's protocols that is among `ours`.
    pub fn negotiate(mut request: Request, ours: &Protocols) -> Result<Self, Refusal> {
        let bad = |message: &str| (StatusCode::BAD_REQUEST, message.to_owned());
        let connection = hyper::upgrade::on(&mut request);
        let (asked, mut answer) = (request.headers(), HeaderMap::new());
        let wants =
            |name| list(asked, &header::UPGRADE).any(|each| each.eq_ignore_ascii_case(name));
        let (transport, name, field, ours) = if wants("websocket") {
            let key = asked.get(header::SEC_WEBSOCKET_KEY);
            let key = key.ok_or_else(|| bad("the request has no Sec-WebSocket-Key"))?;
            let proof = derive_accept_key(key.as_bytes()).try_into().expect("base64 is text");
            answer.insert(header::SEC_WEBSOCKET_ACCEPT, proof);
            (Transport::WebSocket, "websocket", header::SEC_WEBSOCKET_PROTOCOL, ours.websocket)
        } else if wants("SPDY/3.1") {
            (Transport::Spdy, "SPDY/3.1", SPDY_PROTOCOL, ours.spdy)
        } else {
            return Err(bad("this request must upgrade to SPDY/3.1 or to a WebSocket"));
        };
        answer.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
        answer.insert(header::UPGRADE, HeaderValue::from_static(name));

        let theirs: Vec<&str> = list(asked, &field).collect();
        let protocol = match theirs.iter().find_map(|each| ours.iter().find(|our| *our == each)) {
            Some(&protocol) => {
                answer.insert(field, HeaderValue::from_static(protocol));
                protocol
            }
            None if theirs.is_empty() => "",
            None => {
                let message = format!("the client speaks {theirs:?}, and the node {ours:?}");
                return Err((StatusCode::FORBIDDEN, message));
            }
        };
        Ok(Self { transport, protocol, answer, connection })
    }

    /// The response that switches protocols. `session` starts once it has been sent.
    pub fn then<Session: Future<Output = ()> + Send>(
        self,
        session: impl FnOnce(Connection) -> Session + Send + 'static,
    ) -> Response {
        tokio::spawn(async move {
            if let Ok(connection) = self.connection.await {
                session(TokioIo::new(connection)).await;
            }
        });
        (StatusCode::SWITCHING_PROTOCOLS, self.answer).into_response()
    }
}

/// The items of a header that may both repeat and hold commas.
fn list<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|item| !item.is_empty())
}
