//! Gives the host back the memory that pods which have come and gone have left free.

use std::sync::Arc;
use std::time::Duration;

use crate::Node;

/// Long enough for a burst to be over, and its events sent.
const CALM: Duration = Duration::from_secs(10);

pub async fn after_turnover(node: Arc<Node>) {
    let mut turnover = node.pods.watch_turnover();
    while turnover.changed().await.is_ok() {
        while let Ok(Ok(())) = tokio::time::timeout(CALM, turnover.changed()).await {}
        berth_runtime::return_free_memory();
    }
}
