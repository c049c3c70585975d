//! Downloading one package, with retries, and checking it against its pin.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use reqwest::{Client, StatusCode};
use ring::digest::{Context, SHA256};

use super::package::Package;
use crate::Progress;
use crate::files::OrCannot;

const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// How long a server may say nothing.
const SILENCE: Duration = Duration::from_secs(30);

/// Whether `path` holds exactly `package`.
pub fn is_intact(package: &Package, path: &Path) -> bool {
    let Ok(mut file) = File::open(path) else { return false };
    let mut digest = Context::new(&SHA256);
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = file.read(&mut buffer) {
        digest.update(&buffer[..length]);
    }
    hex::encode(digest.finish()) == package.sha256
}

/// Fetches `package` from `url` to `path`, which appears only once it is verified.
pub async fn download(
    package: &Package,
    url: &str,
    path: &Path,
    progress: &dyn Fn(Progress),
) -> Result<(), Fault> {
    // reqwest reads the proxy variables and the system's trust store itself.
    let client = Client::builder()
        .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(SILENCE)
        .read_timeout(SILENCE)
        .build()
        .or_fault(Code::ControlPlaneMissing, || "cannot set up HTTPS")
        .map_err(|fault| fault.fix("install the system's CA certificates"))?;
    let partial = Partial(path.with_added_extension("partial"));
    let mut attempt = 1;
    loop {
        match transfer(&client, package, url, &partial.0, progress).await {
            Ok(()) => return fs::rename(&partial.0, path).or_cannot("create", path),
            Err(Failure::Passing(_)) if attempt < ATTEMPTS => {}
            Err(Failure::Passing(fault) | Failure::Lasting(fault)) => return Err(fault),
        }
        tokio::time::sleep(FIRST_PAUSE * 2_u32.pow(attempt - 1)).await;
        attempt += 1;
    }
}

/// A file that is removed however its download ends, cancellation included.
struct Partial(PathBuf);

impl Drop for Partial {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

enum Failure {
    /// Another attempt may succeed.
    Passing(Fault),
    Lasting(Fault),
}

async fn transfer(
    client: &Client,
    package: &Package,
    url: &str,
    path: &Path,
    progress: &dyn Fn(Progress),
) -> Result<(), Failure> {
    let failed = |error: reqwest::Error| {
        let refused = error.status().is_some_and(|status| {
            status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS
        });
        let fault = unavailable(format!("cannot download {}", package.file)).caused_by(&error);
        if refused || error.is_builder() {
            Failure::Lasting(fault)
        } else {
            Failure::Passing(fault)
        }
    };
    let mut file = File::create(path).or_cannot("create", path).map_err(Failure::Lasting)?;
    let response = client.get(url).send().await;
    let mut response = response.and_then(reqwest::Response::error_for_status).map_err(failed)?;
    let mut digest = Context::new(&SHA256);
    let mut done = 0;
    // The pinned size bounds what a wrong server can write to the disk.
    while done <= package.size
        && let Some(chunk) = response.chunk().await.map_err(failed)?
    {
        digest.update(&chunk);
        file.write_all(&chunk).or_cannot("write", path).map_err(Failure::Lasting)?;
        done += chunk.len() as u64;
        progress(Progress::Bytes { done, total: package.size });
    }
    let sha256 = hex::encode(digest.finish());
    if sha256 == package.sha256 {
        return Ok(());
    }
    let fault = unavailable(format!("{} does not match its checksum", package.file))
        .evidence(format!("expected {} bytes with sha256 {}", package.size, package.sha256))
        .evidence(format!("received {done} bytes with sha256 {sha256}"));
    Err(if done < package.size { Failure::Passing(fault) } else { Failure::Lasting(fault) })
}

fn unavailable(summary: String) -> Fault {
    Fault::new(Code::ControlPlaneMissing, summary).fix(
        "check the network and HTTPS_PROXY, set BERTH_CONDA_CHANNEL to a mirror of conda-forge, or \
         name a folder of programs with --control-plane-dir",
    )
}
