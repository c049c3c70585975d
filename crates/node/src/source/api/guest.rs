//! The API server of a tenant other than `system` as a source.

use std::convert::Infallible;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_fault::{Code, Fault, OrFault};
use berth_network::Uplink;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::{ApiSource, pods, registration, view};
use crate::key::TenantName;
use crate::network::{Delegation, Site};
use crate::node::Node;
use crate::server::{self, Credentials};
use crate::share;
use crate::source::Event;
use crate::tenancy::{Lodging, Terms, border};
use crate::tenant::Tenant;

/// Registers the node with the tenant `name`, and runs its pods. Returns only if it cannot begin.
pub async fn serve_guest(
    node: Arc<Node>,
    name: TenantName,
    lodging: Lodging,
    uplink: Uplink,
) -> Result<Infallible, Fault> {
    let terms = lodging.terms();
    let (port, credentials) =
        (terms.grant.id.kubelet_port(), Credentials::granted(&terms.grant.credentials)?);
    let listener = server::listen(node.address, port).await?;
    border::open(&lodging).await?;

    let source = Arc::new(ApiSource::connect(config(&terms)?, node.name.clone())?);
    let (pod_ranges, delegation) = (vec![terms.grant.spec.pod_range.into()], Delegation::default());
    let site = Site { uplink, pod_ranges, delegation, lodging: Some(lodging.clone()) };
    let tenant = Tenant::new(name, node, source.clone(), Some(site));
    let (.., never) = tokio::join!(
        hold_to_quota(&tenant, &lodging),
        border::serve(&tenant, &lodging),
        view::fill(&source),
        crate::network::serve(&tenant),
        registration::maintain(&source, &tenant, None, port, &[], &[]),
        server::serve_kubelet(listener, credentials, source.calls.client.clone(), tenant.clone()),
        pods::follow(&source, &tenant),
    );
    Ok(never)
}

/// It names no file, program or proxy.
fn config(Terms { server, grant, .. }: &Terms) -> Result<kube::Config, Fault> {
    let (credentials, url) = (&grant.credentials, format!("https://{server}"));
    let mut config = kube::Config::new(url.parse().expect("an address makes a URL"));
    let authorities = CertificateDer::pem_slice_iter(credentials.authority.as_bytes());
    let authorities: Result<_, _> = authorities.map(|read| read.map(|der| der.to_vec())).collect();
    config.root_cert =
        Some(authorities.or_fault(Code::TenantUnavailable, || "cannot read its authority")?);
    config.tls_server_name.clone_from(&credentials.server_name);
    let user = &mut config.auth_info;
    user.client_certificate_data = Some(BASE64_STANDARD.encode(&credentials.client_certificate));
    user.client_key_data = Some(BASE64_STANDARD.encode(&credentials.client_key).into());
    Ok(config)
}

async fn hold_to_quota(tenant: &Tenant, lodging: &Lodging) {
    let (mut terms, mut turnover) = (lodging.watch_terms(), tenant.node.pods.watch_turnover());
    let mut has_failed = false;
    loop {
        // A quota below what the pods now use can be set once some have gone.
        let outcome = share::enforce_quota(tenant);
        if let (Err(error), false) = (&outcome, has_failed) {
            let fault =
                Fault::new(Code::CgroupUnusable, "the kernel does not yet enforce the quota");
            tenant.source.announce_node(Event::fault(&fault.caused_by(error)));
        }
        has_failed = outcome.is_err();
        tokio::select! {
            _ = terms.changed() => tenant.shortage.notify_one(),
            _ = turnover.changed(), if has_failed => {}
        }
    }
}
