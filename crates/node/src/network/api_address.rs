//! Where Services are left to another program, finds out whether any serves the API server's.
//!
//! If none does, all that anybody sees is `dial tcp 10.96.0.1:443: i/o timeout`.

use std::net::SocketAddr;
use std::time::Duration;

use berth_fault::{Code, Fault};
use tokio::net::TcpStream;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::pod::PodContext;
use crate::source::Event;
use crate::tenant::Tenant;
use crate::view::{Listing, Name, View};

/// Long enough for one lost SYN.
const DIAL: Duration = Duration::from_millis(1200);

const WHILE_SERVED: Duration = Duration::from_secs(10);
const WHILE_UNSERVED: Duration = Duration::from_millis(500);

/// An event is forgotten after an hour.
const DIALS_BETWEEN_REMINDERS: u32 = 1000;

#[derive(Default)]
pub struct ApiAddress {
    unserved: watch::Sender<Option<(SocketAddr, Fault)>>,
    suspicion: Notify,
}

impl ApiAddress {
    /// Tells a pod that is starting, whose own errors will not say why.
    pub fn admit(&self, pod: &PodContext) {
        match &*self.unserved.borrow() {
            Some((_, fault)) => pod.announce(None, Event::fault(fault)),
            None => self.suspicion.notify_one(),
        }
    }

    /// The real cause, if `fault` is a plugin's failure to reach that address.
    pub async fn blame(&self, tenant: &Tenant, fault: Fault) -> Fault {
        let address = of(tenant.source.view()).filter(|&address| mentions(&fault, address));
        if address.is_some() && self.unserved.borrow().is_none() {
            return blame(probe(tenant).await.as_ref(), fault);
        }
        self.blame_at_once(fault)
    }

    /// The same, by what is known already.
    pub fn blame_at_once(&self, fault: Fault) -> Fault {
        blame(self.unserved.borrow().as_ref(), fault)
    }
}

fn blame(unserved: Option<&(SocketAddr, Fault)>, symptom: Fault) -> Fault {
    match unserved.filter(|(address, _)| mentions(&symptom, *address)) {
        Some((_, cause)) => cause.clone().evidence(format!("so {}", symptom.summary)),
        None => symptom,
    }
}

fn mentions(fault: &Fault, address: SocketAddr) -> bool {
    // Calico puts brackets around any address.
    fault.to_string().replace(['[', ']'], "").contains(&address.to_string())
}

/// The address of the Service `kubernetes`.
pub fn of(view: &View) -> Option<SocketAddr> {
    let service = view.services.get(&Name::new("default", "kubernetes"))?;
    let spec = service.spec.as_ref()?;
    let port = spec.ports.as_ref()?.first()?.port.try_into().ok()?;
    Some(SocketAddr::new(spec.cluster_ip.as_ref()?.parse().ok()?, port))
}

pub async fn watch(tenant: &Tenant) {
    let (network, source) = (&tenant.network, &tenant.source);
    if network.serves_services() && network.cni.is_none() {
        return;
    }
    source.view().services.listed().await;
    let mut failures = 0;
    loop {
        let found = probe(tenant).await;
        let old = network.api_address.unserved.send_replace(found.clone());
        // The evidence can grow: the API server's own address may be learnt after the first dial.
        let is_news = found != old || failures % DIALS_BETWEEN_REMINDERS == 0;
        if let Some((_, fault)) = found.as_ref().filter(|_| is_news) {
            tracing::warn!("{fault}");
            source.announce_node(Event::fault(fault));
            let pods = tenant.node.pods.of(&tenant.name).into_iter();
            let present = pods.filter(|(_, entry)| entry.observed.borrow().ending.is_none());
            present.for_each(|(key, _)| source.announce(&key, Event::fault(fault)));
        }
        if let (Some((address, _)), None) = (old, &found) {
            source.announce_node(Event::normal("ServiceProxyFound", format!("{address} answers")));
            tenant.node.ailments.retry_waiting();
        }
        failures = if found.is_some() { failures + 1 } else { 0 };
        sleep(WHILE_UNSERVED).await;
        if found.is_none() {
            _ = timeout(WHILE_SERVED, network.api_address.suspicion.notified()).await;
        }
    }
}

async fn probe(tenant: &Tenant) -> Option<(SocketAddr, Fault)> {
    let view = tenant.source.view();
    let (why, fix) = match view.slices.listing() {
        _ if !tenant.network.serves_services() => (
            "berth runs with --no-services",
            "install kube-proxy, turn on the network's replacement for it, or drop --no-services",
        ),
        Listing::Refused(_) => (
            "berth may not list EndpointSlices",
            "give nodes the role berth:network: berth manifests | kubectl apply -f -",
        ),
        _ => return None,
    };
    let (address, server) = (of(view)?, server(view));
    let direct = async { Some(dial(server?).await) };
    // With the API server itself down, the best of proxies would fail.
    let (Err(error), None | Some(Ok(()))) = tokio::join!(dial(address), direct) else {
        return None;
    };
    let summary = format!("nothing on the node serves {address}, the API server's Service address");
    let mut fault = Fault::new(Code::ServiceProxyMissing, summary)
        .evidence(format!("from the node, {error}"))
        .evidence(why)
        .fix(fix);
    fault
        .evidence
        .extend(server.map(|server| format!("the API server itself answers at {server}")));
    Some((address, fault))
}

fn server(view: &View) -> Option<SocketAddr> {
    let slice = view.slices.get(&Name::new("default", "kubernetes"))?;
    let port = slice.ports.as_ref()?.first()?.port?.try_into().ok()?;
    Some(SocketAddr::new(slice.endpoints.first()?.addresses.first()?.parse().ok()?, port))
}

async fn dial(address: SocketAddr) -> Result<(), &'static str> {
    match timeout(DIAL, TcpStream::connect(address)).await {
        Ok(Ok(_)) => Ok(()),
        // In one wording, since which it is can change from one attempt to the next.
        _ => Err("no connection to it can be made"),
    }
}
