//! Certificates for a sealed host, and OpenSSL's HTTPS server.

use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use crate::registry::free_address;
use crate::{HOST_ADDRESS, eventually, require, run, scratch};

/// A folder with `ca.crt`, and a `leaf.cert` and `leaf.key` for this host as server or client.
pub fn certificates() -> PathBuf {
    let folder = scratch();
    let leaf = format!(
        "-subj /CN=leaf -CA ca.crt -CAkey ca.key -keyout leaf.key -out leaf.cert \
        -addext subjectAltName=IP:{HOST_ADDRESS} -addext basicConstraints=CA:FALSE"
    );
    for request in ["-subj /CN=ca -keyout ca.key -out ca.crt", &leaf] {
        run(require("openssl", "openssl")
            .args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split(' '))
            .args(request.split(' '))
            .current_dir(&folder));
    }
    folder
}

/// Serves the files of a folder until it is dropped.
pub struct Https {
    pub address: SocketAddr,
    /// A `registries.yaml` that trusts it.
    pub trust: String,
    process: Child,
}

impl Https {
    pub fn serve(folder: &Path) -> Self {
        let (certificates, address) = (certificates(), free_address(HOST_ADDRESS));
        let process = require("openssl", "openssl")
            .args(["s_server", "-quiet", "-WWW", "-accept", &address.to_string(), "-cert"])
            .arg(certificates.join("leaf.cert"))
            .arg("-key")
            .arg(certificates.join("leaf.key"))
            .current_dir(folder)
            .stderr(Stdio::null())
            .spawn()
            .expect("openssl starts");
        eventually("the server to listen", || {
            TcpStream::connect(address).map_err(|e| e.to_string())
        });
        let authority = certificates.join("ca.crt");
        let trust = format!("configs: {{'{address}': {{tls: {{ca_file: {authority:?}}}}}}}\n");
        Self { address, trust, process }
    }
}

impl Drop for Https {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
