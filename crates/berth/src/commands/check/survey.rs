//! Runs the check's pods, and gathers what they saw.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use berth_fault::{Code, Fault};
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::ResourceExt;
use tokio::time::{Instant, timeout_at};

use super::objects::{self, Role};
use super::plan::{Machine, Path, Servers, plan};
use super::site::Site;
use super::within;
use crate::commands::probe::trial::{Ending, Outcome, Trial, log_line};
use crate::summary;

#[derive(Default)]
pub struct Survey {
    /// The ready nodes. Everything else here knows them by their place in this list.
    pub nodes: Vec<Machine>,
    pub unready: Vec<String>,
    pub has_api_server: bool,
    /// Why a node's pods have nothing to tell.
    pub stuck: BTreeMap<usize, Fault>,
    pub outcomes: BTreeMap<Path, Outcome>,
    /// The failed paths whose datagrams did reach the server.
    pub arrived: BTreeSet<Path>,
}

/// In sixths of `timeout`: the servers have two to start, and the clients until the fifth to end.
pub async fn conduct(site: &mut Site<'_>, timeout: Duration) -> Result<Survey> {
    let (began, patience) = (Instant::now(), timeout / 6);
    let (nodes, unready) = within(patience * 2, site.nodes()).await?;
    ensure!(!nodes.is_empty(), "no node is ready; berth get nodes lists them");
    let api = within(patience * 2, site.api_server()).await?;
    let mut survey = Survey { nodes, unready, has_api_server: api.is_some(), ..Survey::default() };
    let work = async {
        let servers = survey.start_servers(site, began + patience * 2).await?;
        let trials = plan(&survey.nodes, &servers, api, &site.namespace);
        survey.run_clients(site, &trials, patience, began + patience * 5).await?;
        survey.trace(site, Instant::now() + patience / 2).await;
        Ok(())
    };
    within(timeout.saturating_sub(began.elapsed()), work).await?;
    Ok(survey)
}

impl Survey {
    async fn start_servers(
        &mut self,
        site: &mut Site<'_>,
        deadline: Instant,
    ) -> Result<BTreeMap<usize, Servers>> {
        let sets = self.nodes.iter().enumerate().map(|(n, node)| objects::servers(n, &node.name));
        site.create([objects::policy()].into_iter().chain(sets.flatten()).collect()).await?;
        let services = site.services().await?;
        let has_settled = |pod: &Pod| address(pod).is_some() || summary::is_finished(pod);
        let pods = await_pods(site, 2 * self.nodes.len(), has_settled, deadline).await?;

        let mut started = BTreeMap::new();
        for node in 0..self.nodes.len() {
            let name = Role::Server.name(node);
            let service = services.iter().find(|service| service.name_any() == name);
            let (cluster_ip, node_port) = (service.and_then(frontends))
                .with_context(|| format!("the Service {name} was given no IPv4 address"))?;
            let [server, guarded] = [Role::Server, Role::Guarded].map(|role| {
                let pod = pods.get(&role.name(node));
                pod.and_then(address).ok_or_else(|| self.fault_of(role, node, pod))
            });
            match (server, guarded) {
                (Ok(server), Ok(guarded)) => {
                    started.insert(node, Servers { server, guarded, cluster_ip, node_port });
                }
                (Err(fault), _) | (_, Err(fault)) => _ = self.stuck.insert(node, fault),
            }
        }
        Ok(started)
    }

    async fn run_clients(
        &mut self,
        site: &mut Site<'_>,
        trials: &BTreeMap<Path, Trial>,
        patience: Duration,
        deadline: Instant,
    ) -> Result<()> {
        let of = |node| trials.iter().filter(move |(path, _)| path.from == node);
        let nodes: BTreeSet<usize> = trials.keys().map(|path| path.from).collect();
        if nodes.is_empty() {
            return Ok(());
        }
        let clients = nodes.iter().map(|&node| {
            objects::client(node, &self.nodes[node].name, of(node).map(|each| each.1), patience)
        });
        site.create(clients.collect()).await?;
        let has_ended = |pod: &Pod| objects::is_client(pod) && summary::is_finished(pod);
        let pods = await_pods(site, nodes.len(), has_ended, deadline).await?;

        let read = async |node| {
            let name = Role::Client.name(node);
            if pods.get(&name).is_none_or(|pod| summary::phase(pod) != "Succeeded") {
                return Err(self.fault_of(Role::Client, node, pods.get(&name)));
            }
            let log = within(patience / 2, site.log(&name)).await;
            log.and_then(|log| Ok(serde_json::from_str::<Vec<Outcome>>(&log)?)).map_err(|error| {
                let node = &self.nodes[node].name;
                Fault::new(Code::CheckPodFailed, format!("cannot read a pod's log on {node}"))
                    .caused_by(&*error)
                    .fix(format!("see that the API server can reach the kubelet port of {node}"))
            })
        };
        for (&node, read) in nodes.iter().zip(join_all(nodes.iter().copied().map(read)).await) {
            match read {
                Ok(outcomes) => self.outcomes.extend(of(node).map(|each| *each.0).zip(outcomes)),
                Err(fault) => _ = self.stuck.insert(node, fault),
            }
        }
        Ok(())
    }

    /// Asks the servers which of the failed paths got as far as them.
    async fn trace(&mut self, site: &Site<'_>, deadline: Instant) {
        let failed = self.outcomes.iter().filter(|(_, outcome)| outcome.ending != Ending::Passed);
        let failed: Vec<Path> = failed.map(|(path, _)| *path).collect();
        let nodes: BTreeSet<usize> = failed.iter().map(|path| path.to).collect();
        let arrivals = nodes.into_iter().map(async |node| {
            let log = timeout_at(deadline, site.log(&Role::Server.name(node))).await;
            let log = log.ok().and_then(Result::ok).unwrap_or_default();
            let is_logged = |path: &Path| log.lines().any(|line| line == log_line(&path.label()));
            failed.iter().copied().filter(|path| path.to == node).filter(is_logged).collect()
        });
        self.arrived = join_all(arrivals).await.into_iter().flat_map(Vec::into_iter).collect();
    }

    /// Why a pod is not where it should be by now, in its own words if it has any.
    fn fault_of(&self, role: Role, node: usize, pod: Option<&Pod>) -> Fault {
        let (name, node) = (role.name(node), &self.nodes[node].name);
        let status = pod.map_or("missing".into(), summary::status);
        let code = Code::ALL.iter().find(|code| code.reason() == status && status != "Unknown");
        let summary = format!("the pod {name} on {node} is {status}");
        let fault = Fault::new(*code.unwrap_or(&Code::CheckPodFailed), summary);
        let Some(message) = pod.and_then(complaint) else {
            return fault.fix(format!("read the log of {node}, or raise --timeout if it is slow"));
        };
        match message.split_once(". Fix: ") {
            Some((cause, fix)) => fault.evidence(cause).fix(fix),
            None if status == "ErrImageNeverPull" => fault
                .evidence(message)
                .fix(format!("only berth's nodes have that image: run berth on {node}")),
            None => fault.evidence(message).fix(format!("kubectl describe node {node}")),
        }
    }
}

/// The pods by name, as they were when `count` of them had arrived, or at `deadline`.
async fn await_pods(
    site: &Site<'_>,
    count: usize,
    has_arrived: impl Fn(&Pod) -> bool,
    deadline: Instant,
) -> Result<BTreeMap<String, Pod>> {
    let mut latest = Vec::new();
    let watch = site.watch(|pods| {
        latest = pods;
        latest.iter().filter(|pod| has_arrived(pod)).count() >= count
    });
    timeout_at(deadline, watch).await.unwrap_or(Ok(()))?;
    Ok(latest.into_iter().map(|pod| (pod.name_any(), pod)).collect())
}

/// That of a pod that runs.
fn address(pod: &Pod) -> Option<Ipv4Addr> {
    let status = pod.status.as_ref().filter(|_| summary::phase(pod) == "Running")?;
    status.pod_ips.iter().flatten().find_map(|each| each.ip.parse().ok())
}

fn frontends(service: &Service) -> Option<(Ipv4Addr, u16)> {
    let spec = service.spec.as_ref()?;
    let port = spec.ports.as_ref()?.first()?.node_port?;
    Some((spec.cluster_ip.as_ref()?.parse().ok()?, port.try_into().ok()?))
}

fn complaint(pod: &Pod) -> Option<&str> {
    let of_container = summary::statuses(pod).find_map(|container| {
        let ended = || container.state.as_ref()?.terminated.as_ref()?.message.as_deref();
        summary::hindrance(container).map(|(_, message)| message).or_else(ended)
    });
    pod.status.as_ref()?.message.as_deref().or(of_container).map(str::trim)
}
