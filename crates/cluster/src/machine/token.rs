//! Kubernetes' bootstrap tokens, and the sealed authorities that go with one for a new server.

use std::fmt;
use std::net::SocketAddrV4;
use std::str::FromStr;
use std::time::Duration;

use berth_fault::{Code, Fault};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use serde_json::json;

use super::{AuthorityHash, Machine, RELAY, ask};
use crate::api::{Api, reason};
use crate::pki::Authorities;

const SEALED: &str = "sealed";

/// `ID.SECRET`. Its `Debug` shows only the id.
#[derive(Clone)]
pub struct Token {
    id: String,
    secret: String,
}

impl Token {
    fn random() -> Self {
        const ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";
        let letters =
            berth_state::random::<22>().map(|byte| char::from(ALPHABET[usize::from(byte % 32)]));
        Self { id: letters[..6].iter().collect(), secret: letters[6..].iter().collect() }
    }

    pub(super) fn id(&self) -> &str {
        &self.id
    }

    fn authorities_secret(&self) -> String {
        format!("berth-authorities-{}", self.id)
    }
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_part = |part: &str, length| {
            part.len() == length
                && part.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
        };
        match text.trim().split_once('.') {
            Some((id, secret)) if is_part(id, 6) && is_part(secret, 16) => {
                Ok(Self { id: id.into(), secret: secret.into() })
            }
            _ => Err("a token is 6 lowercase letters or digits, a dot, and 16 more"),
        }
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.id, self.secret)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id)
    }
}

/// Opens the authorities. The cluster never has it, so who can read Secrets cannot read those.
#[derive(Clone)]
pub struct ServerKey([u8; 32]);

impl ServerKey {
    /// A key seals one message, so it needs no nonce.
    fn cipher(&self) -> (LessSafeKey, Nonce) {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &self.0).expect("the length is right");
        (LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12]))
    }

    fn seal(authorities: &Authorities) -> (Self, Vec<u8>) {
        let (key, mut bytes) =
            (Self(berth_state::random()), json!(authorities).to_string().into_bytes());
        let (cipher, nonce) = key.cipher();
        cipher
            .seal_in_place_append_tag(nonce, Aad::empty(), &mut bytes)
            .expect("the text is short");
        (key, bytes)
    }

    fn open(&self, mut sealed: Vec<u8>) -> Option<Authorities> {
        let (cipher, nonce) = self.cipher();
        serde_json::from_slice(cipher.open_in_place(nonce, Aad::empty(), &mut sealed).ok()?).ok()
    }

    /// `api` is reached with `token`.
    pub(super) async fn fetch(&self, api: &Api, token: &Token) -> Result<Authorities, Fault> {
        let refused = |summary: &str| {
            Fault::new(Code::TokenRefused, summary)
                .fix("copy the whole command from `berth token --server` on a server")
        };
        let secrets = kube::Api::<Secret>::namespaced(api.client(), "kube-system");
        let secret = match berth_daemon::patiently(secrets.get(&token.authorities_secret())).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => {
                return Err(refused("the token is for workers, and not for a server"));
            }
            found => found.map_err(|error| berth_daemon::fault("read the authorities", &error))?,
        };
        let opened = secret.data.and_then(|mut data| self.open(data.remove(SEALED)?.0));
        opened.ok_or_else(|| refused("the server key is not the one that goes with this token"))
    }
}

impl FromStr for ServerKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = hex::decode(text.trim()).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or("a server key is 64 hex digits")
    }
}

impl fmt::Debug for ServerKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ServerKey")
    }
}

/// All that another machine needs to join. It prints as the command to run there.
pub struct Invitation {
    server: SocketAddrV4,
    token: Token,
    authority: AuthorityHash,
    server_key: Option<ServerKey>,
    pub expires: Timestamp,
}

impl fmt::Display for Invitation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "berth join {} --token {} --ca-hash {}",
            self.server, self.token, self.authority
        )?;
        self.server_key.iter().try_for_each(|key| write!(f, " --server-key {}", hex::encode(key.0)))
    }
}

impl Machine {
    /// Any number of machines may use it, until `lifetime` has passed.
    pub async fn invite(&self, lifetime: Duration, as_server: bool) -> Result<Invitation, Fault> {
        let (spec, token) = (self.server_spec("make a token")?, Token::random());
        let api = self.administrator(RELAY)?;
        let expires = Timestamp::now().saturating_add(lifetime).unwrap_or(Timestamp::MAX);
        let secret = json!({
            "metadata": {"name": format!("bootstrap-token-{}", token.id)},
            "type": "bootstrap.kubernetes.io/token",
            "stringData": {
                "token-id": token.id,
                "token-secret": token.secret,
                "expiration": format!("{expires:.0}"),
                "usage-bootstrap-authentication": "true",
                "usage-bootstrap-signing": "true",
            },
        });
        let sealed =
            as_server.then(|| self.pki().export()).transpose()?.as_ref().map(ServerKey::seal);
        let store = async {
            let secret = serde_json::from_value(secret).map_err(|error| error.to_string())?;
            let secrets = kube::Api::<Secret>::namespaced(api.client(), "kube-system");
            let owner = secrets.create(&<_>::default(), &secret).await.map_err(reason)?;
            match &sealed {
                Some((_, bytes)) => api.apply(&sealed_objects(&token, &owner, bytes)).await,
                None => Ok(()),
            }
        };
        ask("store a token", store).await?;
        let authority = AuthorityHash::of_pem(&self.authority()?).ok_or_else(|| {
            Fault::new(Code::StateUnusable, "the cluster's CA certificate is damaged")
        })?;
        Ok(Invitation {
            server: spec.front(),
            token,
            authority,
            server_key: sealed.map(|(key, _)| key),
            expires,
        })
    }
}

/// A Secret that only `token` may read. All of it goes when the token does.
fn sealed_objects(token: &Token, owner: &Secret, sealed: &[u8]) -> String {
    let owner =
        json!({"apiVersion": "v1", "kind": "Secret", "name": owner.name_any(), "uid": owner.uid()});
    let metadata = json!({"name": token.authorities_secret(), "namespace": "kube-system", "ownerReferences": [owner]});
    let data = json!({SEALED: ByteString(sealed.into())});
    crate::api::private_secret(&metadata, &data, &format!("system:bootstrap:{}", token.id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_has_kubernetes_form_and_keeps_its_secret_out_of_logs() {
        let token: Token = format!("{}\r\n", Token::random()).parse().unwrap();
        assert_eq!(format!("{token:?}"), token.id);
        assert!("abcdef.0123456789abcde".parse::<Token>().is_err());
    }

    #[test]
    fn only_its_own_key_opens_the_authorities() {
        let authorities = Authorities::from([("ca.key".into(), "private".into())]);
        let (key, sealed) = ServerKey::seal(&authorities);
        assert!(!String::from_utf8_lossy(&sealed).contains("private"));
        assert_eq!(ServerKey([0; 32]).open(sealed.clone()), None);
        assert_eq!(key.open(sealed), Some(authorities));
    }
}
