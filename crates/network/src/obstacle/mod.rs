//! Finds the rule of the host's own firewall that stands in a tag's way.
//!
//! An accept in our table cannot overrule a drop in another, and we edit no other. So we follow a
//! few typical packets through the host's rules, on paper, and say where each one ends. A rule with
//! a test that we cannot evaluate is taken not to match.

mod legacy;
mod nftables;
mod packet;
mod plugin;
mod xtables;

use std::collections::{BTreeMap, BTreeSet};

use berth_fault::{Code, Fault};

use self::packet::{Hook, Packet};
pub use self::plugin::PluginLinks;
use crate::Namespace;
use crate::tag::Tag;
use crate::worker::Worker;

/// Docker empties its other chains when it starts, and leaves this one to the user.
const DOCKER_USER: &str = "DOCKER-USER";

/// Each chain of another program that stops what the tag's pods, or its local cluster, send. A
/// firewall that cannot be read is no obstacle.
pub async fn obstacles(namespace: &Namespace, tag: &str) -> Vec<Fault> {
    let namespace = namespace.clone();
    let search = async {
        let tag = Tag::parse(tag)?;
        let job = async move {
            let packets = packet::typical(&namespace, tag).await?;
            let tables = read_tables(&namespace).await?;
            Ok(tables.iter().flat_map(|table| table.obstacles(&packets)).collect())
        };
        Worker::start()?.run(job).await
    };
    search.await.inspect_err(|fault| tracing::debug!("{fault}")).unwrap_or_default()
}

/// The same for every tag on the host, and apart from those, for the pods of a plugin.
pub async fn host_obstacles(
    namespace: &Namespace,
    plugin: Option<PluginLinks>,
) -> Result<(Vec<Fault>, Vec<Fault>), Fault> {
    let namespace = namespace.clone();
    let job = async move {
        let tables = read_tables(&namespace).await?;
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for tag in packet::tags(&namespace).await? {
            let packets = packet::typical(&namespace, tag).await?;
            ours.extend(tables.iter().flat_map(|table| table.obstacles(&packets)));
        }
        if let Some(links) = plugin {
            let packets = plugin::typical(&namespace, links).await?;
            theirs.extend(tables.iter().flat_map(|table| table.obstacles(&packets)));
        }
        Ok((ours, theirs))
    };
    Worker::start()?.run(job).await
}

async fn read_tables(namespace: &Namespace) -> Result<Vec<Table>, Fault> {
    let mut tables = nftables::read(namespace).await?;
    tables.extend(legacy::read(namespace));
    Ok(tables)
}

struct Table {
    name: String,
    kind: Kind,
    chains: BTreeMap<String, Chain>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Nftables { family: &'static str },
    Legacy,
}

#[derive(Default)]
struct Chain {
    hook: Option<Hook>,
    drops_by_default: bool,
    rules: Vec<Rule>,
}

/// What a rule does with a packet, if anything.
type Rule = Box<dyn Fn(&Packet) -> Option<Action> + Send>;

#[derive(Clone)]
enum Action {
    Accept,
    Drop,
    Reject,
    Return,
    Jump(String),
    Goto(String),
}

/// Where a packet ends, in words.
struct Stop {
    evidence: String,
    passed_docker_user: bool,
}

impl Table {
    fn obstacles(&self, packets: &[Packet]) -> Vec<Fault> {
        let obstacle = |(name, chain): (&String, &Chain)| {
            let at_hook = packets.iter().filter(|packet| Some(packet.hook) == chain.hook);
            let stopped: Vec<_> =
                at_hook.filter_map(|packet| Some((packet, self.follow(name, packet)?))).collect();
            let (packet, stop) = stopped.first()?;
            let fixes = stopped.iter().map(|(packet, stop)| self.fix(name, packet, stop));
            let summary = format!("this host's firewall drops {}", packet.purpose);
            let fault = Fault::new(Code::HostFirewallRejectsPodTraffic, summary);
            let fix = Vec::from_iter(fixes.collect::<BTreeSet<_>>()).join(" && ");
            Some(fault.evidence(&stop.evidence).fix(fix))
        };
        self.chains.iter().filter_map(obstacle).collect()
    }

    /// `None` if the packet gets through. The kernel refuses rules that would loop.
    fn follow(&self, base: &str, packet: &Packet) -> Option<Stop> {
        let table = match self.kind {
            Kind::Nftables { .. } => format!("the table {}", self.name),
            Kind::Legacy => format!("the iptables-legacy table {}", self.name),
        };
        let mut passed_docker_user = false;
        let mut stack = vec![(base.to_owned(), 0)];
        while let Some((name, index)) = stack.pop() {
            passed_docker_user |= name == DOCKER_USER;
            let Some(rule) = self.chains.get(&name)?.rules.get(index) else { continue };
            let verb = match rule(packet) {
                Some(Action::Accept) => return None,
                Some(Action::Drop) => "drops",
                Some(Action::Reject) => "rejects",
                Some(Action::Return) => continue,
                Some(Action::Goto(target)) => {
                    stack.push((target, 0));
                    continue;
                }
                Some(Action::Jump(target)) => {
                    stack.extend([(name, index + 1), (target, 0)]);
                    continue;
                }
                None => {
                    stack.push((name, index + 1));
                    continue;
                }
            };
            let evidence = format!("rule {} in the chain {name} of {table} {verb} it", index + 1);
            return Some(Stop { evidence, passed_docker_user });
        }
        let evidence = format!("the chain {base} of {table} has the policy drop");
        self.chains[base].drops_by_default.then_some(Stop { evidence, passed_docker_user })
    }

    /// The command that lets the packet, and all like it, through.
    fn fix(&self, base: &str, packet: &Packet, stop: &Stop) -> String {
        let is_iptables = self.name == "filter" && matches!(base, "FORWARD" | "INPUT");
        let backend = match self.kind {
            Kind::Legacy => "legacy",
            Kind::Nftables { family: "ip" } if is_iptables => "nft",
            Kind::Nftables { family } => {
                // firewalld may lock its table, and writes it afresh at each reload.
                if let ("firewalld", Some(option)) = (&*self.name, &packet.pass.firewalld) {
                    return format!("firewall-cmd --permanent {option} && firewall-cmd --reload");
                }
                let (table, rule) = (&self.name, &packet.pass.nftables);
                let command = format!("insert rule {family} {table} {base} {rule} accept");
                return format!("nft '{}'", command.replace('\'', r"'\''"));
            }
        };
        let chain = if stop.passed_docker_user { DOCKER_USER } else { base };
        format!("{} -I {chain} {} -j ACCEPT", iptables(backend), packet.pass.iptables)
    }
}

/// The name of the command for one backend. Plain `iptables` is a link to either.
fn iptables(backend: &str) -> String {
    let mut programs = ["/usr/sbin/iptables", "/sbin/iptables"].into_iter();
    let program = programs.find_map(|path| std::fs::canonicalize(path).ok());
    let is_nft = program.map(|program| program.ends_with("xtables-nft-multi"));
    match is_nft.is_none_or(|is_nft| is_nft == (backend == "nft")) {
        true => "iptables".into(),
        false => format!("iptables-{backend}"),
    }
}
