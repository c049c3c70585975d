//! `berth convert`.

use std::collections::BTreeSet;

use berth_manifest::arktos::Converted;
use berth_tenancy::SYSTEM;

use super::apply::{Files, warn};

pub fn run(files: &Files) -> anyhow::Result<()> {
    let Converted { documents, tenants, warnings, key_pairs, .. } = files.read()?;
    // No API server is here to check the pods that were made, and only here are their lines known.
    for pod in documents.iter().filter(|document| document.is_converted_pod()) {
        berth_manifest::objects(std::slice::from_ref(pod), "default")?;
    }
    warnings.iter().for_each(warn);
    key_pairs.iter().map(|pair| &pair.warning).for_each(warn);
    for tenant in BTreeSet::from_iter(tenants.iter().flatten().filter(|name| *name != SYSTEM)) {
        eprintln!(
            "warning: metadata.tenant is left out: give the objects of {tenant} to its own API server"
        );
    }
    let texts = documents.iter().map(|document| serde_saphyr::to_string(&document.value));
    print!("{}", texts.collect::<Result<Vec<_>, _>>()?.join("---\n"));
    Ok(())
}
