//! `berth controller`.

use std::net::SocketAddrV4;
use std::path::PathBuf;

use berth_controller::{Serving, Settings};

use crate::remote;

#[derive(clap::Args)]
pub struct Args {
    /// The controller's own credentials: those of berth:controller [default: $KUBECONFIG]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Print its roles, a default StorageClass and the RuntimeClasses, and exit
    #[arg(long)]
    print_manifests: bool,
    /// Its name in the election, which no other running controller may have [default: a random one]
    #[arg(long)]
    name: Option<String>,
    /// Give the nodes' addresses to each LoadBalancer Service that has no loadBalancerClass
    #[arg(long)]
    load_balancers: bool,
    /// Run the proxy of `berth ingress --print-manifests` while it has an Ingress to serve
    #[arg(long)]
    ingress: bool,
    /// Serve metrics.k8s.io to the API server here
    #[arg(
        long,
        value_name = "ADDRESS:PORT",
        requires_all = ["tls_cert_file", "tls_private_key_file", "front_proxy_ca_file"]
    )]
    metrics_address: Option<SocketAddrV4>,
    /// The certificate to serve it with
    #[arg(long, value_name = "FILE", requires = "metrics_address")]
    tls_cert_file: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "metrics_address")]
    tls_private_key_file: Option<PathBuf>,
    /// The API server's --requestheader-client-ca-file
    #[arg(long, value_name = "FILE", requires = "metrics_address")]
    front_proxy_ca_file: Option<PathBuf>,
    /// The common name in the API server's --proxy-client-cert-file
    #[arg(long, value_name = "NAME", default_value = "front-proxy")]
    front_proxy_name: String,
    #[arg(long, hide = true)]
    granted_nodes: Option<PathBuf>,
    #[arg(long, hide = true, requires = "granted_nodes")]
    egress_socket: Option<PathBuf>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    if args.print_manifests {
        print!("{}", berth_controller::MANIFESTS);
        return Ok(());
    }
    crate::logging::init();
    let random = || format!("controller-{:016x}", u64::from_ne_bytes(berth_state::random()));
    let settings = Settings {
        config: remote::config(args.kubeconfig.as_deref()).await?,
        metrics: args.serving(),
        load_balancers: args.load_balancers,
        ingress: args.ingress,
        granted: args.granted_nodes,
        egress: args.egress_socket,
        name: args.name.unwrap_or_else(random),
    };
    match berth_controller::run(settings).await? {}
}

impl Args {
    fn serving(&self) -> Option<Serving> {
        Some(Serving {
            address: self.metrics_address?,
            certificate: self.tls_cert_file.clone()?,
            key: self.tls_private_key_file.clone()?,
            front_proxy_authority: self.front_proxy_ca_file.clone()?,
            front_proxy_name: self.front_proxy_name.clone(),
        })
    }
}
