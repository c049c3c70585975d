//! Tells an outside load balancer whether this node has an endpoint of a Service.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use berth_network::Namespace;
use hyper::service::service_fn;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::RETRY;
use crate::view::Name;

/// A Service's `healthCheckNodePort`, and how many of its ready endpoints are here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Health {
    pub port: u16,
    pub local_endpoints: usize,
}

#[derive(Default)]
pub struct HealthServers(BTreeMap<Name, (watch::Sender<Health>, AbortOnDropHandle<()>)>);

impl HealthServers {
    /// Each Service's port.
    pub fn ports(&self) -> impl Iterator<Item = (&Name, u16)> {
        self.0.iter().map(|(service, (health, _))| (service, health.borrow().port))
    }

    pub fn set(&mut self, namespace: &Namespace, service: &Name, health: Option<Health>) {
        match (self.0.get(service), health) {
            (_, None) => _ = self.0.remove(service),
            (Some((told, _)), Some(health)) if told.borrow().port == health.port => {
                told.send_replace(health);
            }
            (_, Some(health)) => {
                let (told, health) = watch::channel(health);
                let server = tokio::spawn(serve(namespace.clone(), service.clone(), health));
                self.0.insert(service.clone(), (told, AbortOnDropHandle::new(server)));
            }
        }
    }
}

async fn serve(namespace: Namespace, service: Name, health: watch::Receiver<Health>) {
    let (port, mut has_warned) = (health.borrow().port, false);
    // The port may still be that of a Service which has just given it up.
    let listener = loop {
        match listen(&namespace, port) {
            Ok(listener) => break listener,
            Err(_) if std::mem::replace(&mut has_warned, true) => {}
            Err(error) => tracing::warn!("cannot answer checks of {service} on {port}: {error}"),
        }
        tokio::time::sleep(RETRY).await;
    };
    berth_daemon::accept(listener, |stream, _| {
        let (service, health, mut withdrawn) = (service.clone(), health.clone(), health.clone());
        let answer =
            service_fn(move |_| std::future::ready(Ok(answer(&service, *health.borrow()))));
        let stop = async move { _ = withdrawn.wait_for(|_| false).await };
        berth_daemon::serve_http1(stream, answer, stop)
    })
    .await;
}

fn listen(namespace: &Namespace, port: u16) -> io::Result<TcpListener> {
    let listener =
        namespace.run(|| std::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)))??;
    listener.set_nonblocking(true)?;
    TcpListener::from_std(listener)
}

/// In kube-proxy's form, which balancers read.
fn answer(service: &Name, Health { local_endpoints, .. }: Health) -> Response {
    let status = if local_endpoints > 0 { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    let body = serde_json::json!({
        "service": {"namespace": service.namespace, "name": service.name},
        "localEndpoints": local_endpoints,
        "serviceProxyHealthy": true,
    });
    let weight = [("x-load-balancing-endpoint-weight", local_endpoints.to_string())];
    (status, weight, Json(body)).into_response()
}
