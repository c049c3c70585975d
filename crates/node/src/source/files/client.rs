//! The command line's side of the daemon behind `berth run`.

use std::collections::BTreeMap;
use std::io;

use berth_fault::{Code, Fault, OrFault};
use berth_manifest::{Object, ObjectKey};
use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, Lines};
use tokio::net::UnixStream;

use super::service::{Annotate, Apply, Changes, Delete, SOCKET, Services};
use super::store::{self, Outcomes};
use crate::node::NodeFolder;
use crate::server::LogOptions;

type Reader = Box<dyn AsyncBufRead + Send + Unpin>;

#[derive(Clone, Debug)]
pub struct Client(NodeFolder);

fn lost() -> &'static str {
    "lost the connection to berth's daemon"
}

impl Client {
    pub fn new(folder: NodeFolder) -> Self {
        Self(folder)
    }

    /// Whether anything is applied or left over, so that a daemon should be running.
    pub fn has_work(&self) -> bool {
        store::path(&self.0).exists() || self.0.is_claimed()
    }

    /// It takes an answer: the socket of a daemon that is dying still accepts.
    pub async fn is_up(&self) -> bool {
        self.request(Method::GET, "/", &()).await.is_ok()
    }

    async fn connect(&self) -> io::Result<UnixStream> {
        let folder = berth_state::Folder::open(self.0.path())?;
        UnixStream::connect(folder.short_path(SOCKET)).await
    }

    async fn request(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<Response<Incoming>, Fault> {
        let exchange = async {
            let request = Request::builder()
                .method(method)
                .uri(path)
                .header("content-type", "application/json");
            let request = request
                .body(Full::<Bytes>::from(serde_json::to_vec(body)?))
                .map_err(io::Error::other)?;
            let stream = TokioIo::new(self.connect().await?);
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(stream).await.map_err(io::Error::other)?;
            tokio::spawn(connection);
            sender.send_request(request).await.map_err(io::Error::other)
        };
        exchange.await.or_fault(Code::NodeUnreachable, lost)
    }

    async fn change(&self, path: &str, body: &impl Serialize) -> Outcomes {
        decode(self.request(Method::POST, path, body).await?).await?
    }

    pub async fn services(&self) -> Result<Services, Fault> {
        decode(self.request(Method::GET, "/services", &()).await?).await
    }

    /// Applies all of `objects` or none. With `only_new`, none of them may exist yet.
    pub async fn apply(&self, objects: Vec<Object>, only_new: bool) -> Outcomes {
        self.change("/apply", &Apply { objects, only_new }).await
    }

    pub async fn annotate(&self, pod: &Pod, key: &str, value: &str) -> Result<(), Fault> {
        let pod = Object::Pod(pod.clone().into()).key();
        self.change("/annotate", &Annotate { pod, key: key.into(), value: value.into() })
            .await
            .map(drop)
    }

    /// Returns once the objects' pods are gone. `grace` overrides their own periods.
    pub async fn delete(&self, keys: Vec<ObjectKey>, grace: Option<i64>) -> Outcomes {
        self.change("/delete", &Delete { keys, grace }).await
    }

    /// Asks the daemon to end. True unless it still has something to run.
    pub async fn retire(&self) -> bool {
        // It may end before its answer is out.
        self.request(Method::POST, "/retire", &())
            .await
            .map_or(true, |response| response.status().is_success())
    }

    pub async fn watch(&self) -> Result<PodStream, Fault> {
        let lines = reader(self.request(Method::GET, "/watch", &()).await?).lines();
        Ok(PodStream { lines, pods: BTreeMap::new() })
    }

    pub async fn logs(
        &self,
        namespace: &str,
        pod: &str,
        container: &str,
        options: &LogOptions,
    ) -> Result<Reader, Fault> {
        let query = serde_urlencoded::to_string(options).unwrap_or_default();
        let response = self
            .request(
                Method::GET,
                &format!("/containerLogs/{namespace}/{pod}/{container}?{query}"),
                &(),
            )
            .await?;
        match response.status().is_success() {
            true => Ok(reader(response)),
            false => Err(Fault::new(
                Code::ObjectConflict,
                String::from_utf8_lossy(&whole(response).await?).trim(),
            )),
        }
    }
}

async fn whole(response: Response<Incoming>) -> Result<Bytes, Fault> {
    Ok(response.into_body().collect().await.or_fault(Code::NodeUnreachable, lost)?.to_bytes())
}

async fn decode<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T, Fault> {
    let answer = whole(response).await?;
    serde_json::from_slice(&answer).map_err(|_| {
        Fault::new(Code::NodeUnreachable, "berth's daemon does not understand the request")
            .evidence(format!("it answered {:?}", String::from_utf8_lossy(&answer)))
            .fix("if berth was upgraded, kill the `berth daemon` process; its pods run on")
    })
}

fn reader(response: Response<Incoming>) -> Reader {
    Box::new(tokio_util::io::StreamReader::new(
        response.into_body().into_data_stream().map_err(io::Error::other),
    ))
}

/// The daemon's pods, as they change.
pub struct PodStream {
    lines: Lines<Reader>,
    pods: BTreeMap<String, Pod>,
}

impl PodStream {
    /// All the pods: at once the first time, and then after each change. Cancel-safe.
    pub async fn next(&mut self) -> Result<impl Iterator<Item = &Pod>, Fault> {
        let line =
            self.lines.next_line().await.or_fault(Code::NodeUnreachable, lost)?.unwrap_or_default();
        let Changes::<Pod> { changed, gone } =
            serde_json::from_str(&line).or_fault(Code::NodeUnreachable, lost)?;
        self.pods.retain(|uid, _| !gone.contains(uid));
        self.pods.extend(
            changed.into_iter().map(|pod| (pod.metadata.uid.clone().unwrap_or_default(), pod)),
        );
        Ok(self.pods.values())
    }
}
