//! NetworkPolicy on this node.

use berth_fault::Fault;

use crate::pod::PodContext;
use crate::tenant::Tenant;

#[derive(Default)]
pub struct Policy {}

impl Policy {
    /// Called before a pod gets its link.
    pub async fn admit(&self, _pod: &PodContext) -> Result<(), Fault> {
        Ok(())
    }

    /// Called once a pod is cut off, and before its address is free. Can be repeated.
    pub async fn release(&self, _pod: &PodContext) {}
}

pub async fn serve(_tenant: &Tenant) {}
