//! One tenant's share of the store.

use std::collections::HashSet;

use berth_fault::Fault;

use super::Store;
use crate::Digest;

impl Store {
    /// Removes every name that `tenant` pulled, then the layers that nothing uses any more. Stop
    /// its pulls first, since one that is under way still records its name.
    pub fn forget_tenant(&self, tenant: &str) -> Result<(), Fault> {
        let lock = self.exclusive()?;
        let removed = (self.names()?.iter())
            .filter(|name| name.naming.tenant.as_deref() == Some(tenant))
            .map(|name| self.forget(name))
            .fold(Ok(()), Result::and);
        drop(lock);
        removed.and(self.collect())
    }

    /// The layers that `tenant` may read: those of its own names and of imported images.
    pub(crate) fn layers_of(&self, tenant: &str) -> Result<HashSet<Digest>, Fault> {
        Ok((self.names()?.into_iter())
            .filter(|name| name.naming.tenant.as_deref().is_none_or(|owner| owner == tenant))
            .flat_map(|name| name.layers.into_iter().chain(name.covered))
            .collect())
    }
}
