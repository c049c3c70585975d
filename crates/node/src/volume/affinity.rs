//! Whether a PersistentVolume is on this node. The scheduler sees to that, but a pod that sets
//! `nodeName` never meets it, and would get whatever this node has at the volume's path.

use k8s_openapi::api::core::v1::{Node, NodeSelector};
use kube::ResourceExt;

use crate::admission::meets;

pub fn selects(selector: &NodeSelector, node: &Node) -> bool {
    selector.node_selector_terms.iter().any(|term| {
        let labels = term.match_expressions.iter().flatten();
        let labels = labels.map(|wanted| meets(wanted, node.labels().get(&wanted.key)));
        // `metadata.name` is the only field that a term may name.
        let fields = term.match_fields.iter().flatten();
        let fields = fields.map(|wanted| meets(wanted, node.metadata.name.as_ref()));
        labels.chain(fields).reduce(|all, one| all && one) == Some(true)
    })
}
