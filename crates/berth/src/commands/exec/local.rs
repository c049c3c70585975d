//! Exec in a pod of `berth run`, straight through the keeper.

use std::io;

use anyhow::Context as _;
use berth_runtime::{ContainerId, Runtime};
use futures::StreamExt;

use super::{Args, terminal};
use crate::{Context, local, pod_name, summary};

pub async fn run(args: Args, context: &Context) -> anyhow::Result<i32> {
    let pod = pod_name::find_here(context, args.place.local_namespace(), &args.pod).await?;
    anyhow::ensure!(!berth_manifest::vm::is_vm(&pod), berth_node::NO_EXEC);
    let name = summary::container(&pod, args.container.as_deref());
    let status = summary::statuses(&pod).find(|status| status.name == name);
    let running =
        status.filter(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()));
    let id = running.and_then(|status| {
        ContainerId::try_from(status.container_id.as_ref()?.rsplit('/').next()?.to_owned()).ok()
    });
    let id = id.with_context(|| {
        format!(
            "{} has no running container {name:?}; its status is {}",
            args.pod,
            summary::status(&pod)
        )
    })?;

    let _raw = (args.tty && args.stdin).then(terminal::Raw::enter).transpose()?;
    let sizes = args.tty.then(terminal::sizes).transpose()?;
    let runtime = Runtime::visit(&local::folder(context).runtime());
    let mut process = runtime.exec(&id, args.command, args.tty).await?;
    if let Some(mut input) = process.input.take() {
        if let Some(mut sizes) = sizes {
            let terminal = input.clone();
            tokio::spawn(async move {
                while let Some(size) = sizes.next().await {
                    terminal.resize(size.ws_col, size.ws_row);
                }
            });
        }
        if args.stdin {
            tokio::spawn(async move { tokio::io::copy(&mut tokio::io::stdin(), &mut input).await });
        }
    }
    let ended = tokio::select! {
        code = process.finish(tokio::io::stdout(), tokio::io::stderr()) => code,
        _ = tokio::signal::ctrl_c() => Err(io::ErrorKind::Interrupted.into()),
    };
    Ok(ended.inspect_err(|_| process.kill())?)
}
