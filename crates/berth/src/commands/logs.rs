//! `berth logs`.

use std::io::ErrorKind;

use berth_node::LogOptions;
use berth_node::source::files::Client;
use k8s_openapi::api::core::v1::Pod;
use kube::api::LogParams;
use kube::{Api, ResourceExt};
use tokio::io::AsyncWriteExt;

use crate::remote::Place;
use crate::{Context, local, pod_name, summary};

#[derive(clap::Args)]
pub struct Args {
    pod: String,
    /// The container [default: the first]
    #[arg(short, long)]
    container: Option<String>,
    /// Go on until the container ends
    #[arg(short, long)]
    follow: bool,
    /// The log of the run before this one
    #[arg(short, long)]
    previous: bool,
    /// Only the last LINES lines
    #[arg(long, value_name = "LINES")]
    tail: Option<u32>,
    /// Begin each line with its time
    #[arg(long)]
    timestamps: bool,
    #[command(flatten)]
    pub place: Place,
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let Args { follow, previous, timestamps, .. } = args;
    let mut output = tokio::io::stdout();
    let copied = match args.place.client(context).await? {
        Some(client) => {
            let pod = pod_name::find_in(&client, &args.pod).await?;
            let container = Some(summary::container(&pod, args.container.as_deref()).into());
            let params = LogParams {
                container,
                follow,
                previous,
                timestamps,
                tail_lines: args.tail.map(i64::from),
                ..LogParams::default()
            };
            let mut output = futures::io::AllowStdIo::new(std::io::stdout());
            let pods = Api::<Pod>::default_namespaced(client);
            futures::io::copy_buf(pods.log_stream(&pod.name_any(), &params).await?, &mut output)
                .await
        }
        None => {
            let namespace = args.place.local_namespace();
            let pod = pod_name::find_here(context, namespace, &args.pod).await?;
            let container = summary::container(&pod, args.container.as_deref());
            let options = LogOptions {
                follow,
                previous,
                timestamps,
                tail_lines: args.tail.map(|lines| lines as usize),
                ..LogOptions::default()
            };
            let mut log = Client::new(local::folder(context))
                .logs(namespace, &pod.name_any(), container, &options)
                .await?;
            tokio::io::copy_buf(&mut log, &mut output).await
        }
    };
    match copied.and(output.flush().await) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
