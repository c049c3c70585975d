//! Judges the nodes' requests for serving certificates, which Kubernetes leaves to others.
//!
//! The same authority vouches for the API servers, so a node may have only its own name and one
//! address that nothing else in the cluster has.

use std::net::Ipv4Addr;

use berth_daemon::Change;
use futures::StreamExt;
use ipnet::Ipv4Net;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509CertificationRequest};

use super::{Agent, insist};
use crate::api::{Api, Signer, address_of, is_node_ready, reason};
use crate::machine::{Wishes, ask, checks};
use crate::supervisor::control_plane::ControlPlane;

/// What is not any node's to have.
struct Taken {
    names: Vec<String>,
    ranges: Vec<Ipv4Net>,
}

impl Agent<'_> {
    pub(super) async fn approve(&self, plane: &ControlPlane, api: &Api) {
        let requests = kube::Api::<CertificateSigningRequest>::all(api.client());
        let mut changes = Box::pin(berth_daemon::changes(
            requests,
            &format!("spec.signerName={}", Signer::Serving.name()),
        ));
        while let Some(change) = changes.next().await {
            let requests = match change {
                Change::All(all) => all,
                Change::Put(one) => vec![one],
                Change::Gone(_) | Change::Failed(_) => continue,
            };
            for request in requests {
                let is_judged = request
                    .status
                    .as_ref()
                    .is_some_and(|status| status.conditions.iter().flatten().count() > 0);
                // Another's request is left to an administrator.
                let node = request
                    .spec
                    .username
                    .as_deref()
                    .and_then(|user| user.strip_prefix("system:node:"));
                let Some(node) = node.filter(|_| !is_judged) else { continue };
                let taken = insist(|| self.taken(plane, api, node)).await;
                let judged = match check(&request.spec.request.0, node, &taken) {
                    Ok(()) => {
                        ask("approve a request", api.approve(&request.name_any(), "BerthNode"))
                            .await
                    }
                    Err(why) => ask("deny a request", api.deny(&request.name_any(), &why)).await,
                };
                // The node asks again.
                judged.unwrap_or_else(|fault| tracing::warn!("{fault}"));
            }
        }
    }

    async fn taken(
        &self,
        plane: &ControlPlane,
        api: &Api,
        asker: &str,
    ) -> Result<Taken, berth_fault::Fault> {
        let nodes = kube::Api::<Node>::all(api.client());
        let nodes =
            ask("list the Nodes", async { nodes.list(&<_>::default()).await.map_err(reason) })
                .await?;
        let others = nodes
            .iter()
            .filter(|node| node.name_any() != asker)
            .filter(|node| is_node_ready(node))
            // It has the address of whichever machine runs it.
            .filter(|node| !berth_manifest::placement::is_virtual(node))
            .filter_map(address_of);
        let servers = self.machine.etcd(self.spec.own.address)?.members().await?;
        let addresses = others
            .chain(servers.iter().filter_map(|it| it.address()))
            .chain(plane.aliases.iter().filter_map(|alias| alias.parse().ok()));
        let loopback = Ipv4Net::new_assert(Ipv4Addr::LOCALHOST, 8);
        Ok(Taken {
            ranges: addresses
                .map(Ipv4Net::from)
                .chain([loopback, plane.service_range, plane.pod_range])
                .collect(),
            names: servers
                .into_iter()
                .map(|server| server.name)
                .chain(plane.aliases.iter().cloned())
                .collect(),
        })
    }
}

fn check(pem: &[u8], node: &str, taken: &Taken) -> Result<(), String> {
    let unreadable = || "it is not a certificate request".to_owned();
    let (_, pem) = x509_parser::pem::parse_x509_pem(pem).map_err(|_| unreadable())?;
    let (_, request) =
        X509CertificationRequest::from_der(&pem.contents).map_err(|_| unreadable())?;
    let subjects = request
        .certification_request_info
        .subject
        .iter_common_name()
        .map(|name| name.as_str().ok());
    if !subjects.eq([Some(&*format!("system:node:{node}"))]) {
        return Err(format!("its subject is not {node}"));
    }
    let names =
        request.requested_extensions().into_iter().flatten().flat_map(
            |extension| match extension {
                ParsedExtension::SubjectAlternativeName(all) => &all.general_names[..],
                _ => &[],
            },
        );
    let is_free = |name: &str| // TLS ignores case, and knows wildcards.
Wishes::parse_name(name).is_ok() && !checks::is_reserved(name) && !taken.names.iter().any(|other| other == name);
    match names.collect::<Vec<_>>()[..] {
        [GeneralName::DNSName(name), GeneralName::IPAddress([a, b, c, d])]
            if *name == node && is_free(name) =>
        {
            let address = Ipv4Addr::new(*a, *b, *c, *d);
            match taken.ranges.iter().any(|range| range.contains(&address)) {
                true => Err(format!("{address} belongs to another part of the cluster")),
                false => Ok(()),
            }
        }
        _ => {
            Err("it must name only the node and one address, and no server may have that name"
                .into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki::Identity;

    #[test]
    fn a_node_gets_only_its_own_name_and_a_free_address() {
        let taken =
            Taken { names: vec!["api.lab".into()], ranges: vec!["10.0.0.1/32".parse().unwrap()] };
        let judge = |asker: &str, identity: Identity| {
            check(identity.request().unwrap().certificate.as_bytes(), asker, &taken)
        };
        let [free, server] = [Ipv4Addr::new(10, 0, 0, 2), Ipv4Addr::new(10, 0, 0, 1)];
        assert_eq!(judge("pi", Identity::kubelet("pi", free)), Ok(()));
        assert!(
            judge("pi", Identity::kubelet("pi", server))
                .unwrap_err()
                .contains("belongs to another")
        );
        assert!(judge("pi", Identity::kubelet("other", free)).unwrap_err().contains("subject"));
        for name in ["kubernetes", "KUBERNETES", "*.default", "api.lab", "hook.default.svc"] {
            assert!(judge(name, Identity::kubelet(name, free)).is_err(), "{name}");
        }
        assert!(
            judge("pi", Identity::server("system:node:pi", &["pi", "kubernetes"], &[free]))
                .is_err()
        );
    }
}
