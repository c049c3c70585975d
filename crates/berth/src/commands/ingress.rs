//! `berth ingress`.

use std::path::PathBuf;

use berth_ingress::Settings;
use tokio::signal::unix::{SignalKind, signal};

use crate::remote;

#[derive(clap::Args)]
pub struct Args {
    /// Print the IngressClass, the roles and the idle Deployment that runs this, and exit
    #[arg(long)]
    print_manifests: bool,
    /// The proxy's credentials [default: its pod's ServiceAccount, or else $KUBECONFIG]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Serve HTTP on this port
    #[arg(long, value_name = "PORT", default_value_t = 8080)]
    http_port: u16,
    /// Serve HTTPS on this port
    #[arg(long, value_name = "PORT", default_value_t = 8443)]
    https_port: u16,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Args { print_manifests, kubeconfig, http_port, https_port } = args;
    if print_manifests {
        print!("{}", berth_ingress::MANIFESTS);
        return Ok(());
    }
    crate::logging::init();
    let mut stop = signal(SignalKind::terminate())?;
    let config = match kube::Config::incluster() {
        Ok(config) if kubeconfig.is_none() => config,
        _ => remote::config(kubeconfig.as_deref()).await?,
    };
    Ok(berth_ingress::run(Settings { config, http_port, https_port }, stop.recv()).await?)
}
