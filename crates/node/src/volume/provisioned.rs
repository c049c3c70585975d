//! The folders behind the PersistentVolumes that berth provisions, as part of the kubelet API.
//!
//! A node may read only the volumes of its own pods, so it cannot see one being released: the
//! controller tells it. A request names a volume and never a path, so whatever a PersistentVolume
//! says, only a folder that was made here can be removed here.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::http::StatusCode;
use axum::routing::put;
use axum::{Json, Router, extract};
use serde_json::{Value, json};

use crate::blocking;
use crate::key::{TenantName, is_plain_name};
use crate::node::NodeFolder;
use crate::server::Refusal;
use crate::tenant::Tenant;

/// `PUT /volumes/NAME` answers `{"path": ...}`. Both methods can be repeated.
pub fn routes() -> Router<Arc<Tenant>> {
    Router::new().route("/volumes/{name}", put(create).delete(delete))
}

/// PersistentVolumes store this path, so it can never move.
pub fn folder(node: &NodeFolder, tenant: &TenantName) -> PathBuf {
    node.path().join("volumes").join(tenant.as_str())
}

/// Whether `path` is one that [`routes`] could have given `tenant`, letter for letter.
pub fn is_of(tenant: &Tenant, path: &str) -> bool {
    let own = folder(&tenant.node.folder, &tenant.name);
    path.rsplit_once('/')
        .is_some_and(|(above, name)| own.as_os_str() == above && is_plain_name(name))
}

async fn create(
    extract::State(tenant): extract::State<Arc<Tenant>>,
    extract::Path(name): extract::Path<String>,
) -> Result<Json<Value>, Refusal> {
    let path = change(&tenant, &name, "create", make).await?;
    Ok(Json(json!({"path": path.to_string_lossy()})))
}

async fn delete(
    extract::State(tenant): extract::State<Arc<Tenant>>,
    extract::Path(name): extract::Path<String>,
) -> Result<(), Refusal> {
    change(&tenant, &name, "remove", berth_state::remove_tree).await.map(drop)
}

async fn change(
    tenant: &Tenant,
    name: &str,
    verb: &'static str,
    act: fn(&Path) -> io::Result<()>,
) -> Result<PathBuf, Refusal> {
    if !is_plain_name(name) {
        return Err((StatusCode::BAD_REQUEST, format!("{name:?} is not a volume's name")));
    }
    let path = folder(&tenant.node.folder, &tenant.name).join(name);
    blocking(move || match act(&path) {
        Ok(()) => Ok(path),
        Err(error) => {
            let message = format!("cannot {verb} {}: {error}", path.display());
            Err((StatusCode::INTERNAL_SERVER_ERROR, message))
        }
    })
    .await
}

/// Any user of a pod may write to it, while the node's folder keeps the host's users out. It is on
/// disk before a PersistentVolume names it.
fn make(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path)?;
    if fs::read_dir(path)?.next().is_none() {
        fs::set_permissions(path, Permissions::from_mode(0o777))?;
    }
    path.ancestors().take(4).try_for_each(|folder| File::open(folder)?.sync_all())
}
