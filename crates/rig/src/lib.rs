//! Sealed hosts for the privileged tests.
//!
//! A test wraps its body in [`sealed`], which runs that one test again on a host of its own: fresh
//! namespaces with no link to the machine's network, and a cgroup subtree. The body is then ordinary
//! code that may bind any port, mount anything and start daemons. All of it ends with the test.

pub mod guest;
pub mod images;
pub mod registry;
pub mod web;

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// The address of a sealed host's `eth0`. Its default route leads nowhere.
pub const HOST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);

/// How long [`eventually`] waits. Generous, because tests run side by side.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Names the test that this process was started to run.
const INSIDE: &str = "BERTH_SEALED_TEST";

/// Runs `body` on a sealed host. Call it as the whole of a `#[test]` function.
pub fn sealed(body: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return body();
    }
    let thread = std::thread::current();
    let test = thread.name().expect("libtest names a thread after its test");
    // A file, because a pipe would wait for any daemon that inherited it.
    let log = tempfile::NamedTempFile::new().expect("a log file");
    let status = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/seal"))
        .arg(std::env::current_exe().expect("the test executable"))
        .args([test, "--exact", "--include-ignored", "--nocapture"])
        .env(INSIDE, test)
        .stdin(Stdio::null())
        .stdout(log.as_file().try_clone().expect("a descriptor"))
        .stderr(log.as_file().try_clone().expect("a descriptor"))
        .status()
        .expect("the seal script starts");
    let output = std::fs::read(log.path()).expect("the log file");
    let output = String::from_utf8_lossy(&output);
    assert!(status.success(), "on the sealed host:\n{output}");
    assert!(output.contains("1 passed"), "the sealed host ran no test:\n{output}");
}

/// A new, empty folder on disk that goes away with the sealed host.
pub fn scratch() -> PathBuf {
    assert!(std::env::var_os(INSIDE).is_some(), "scratch() is for sealed tests");
    tempfile::tempdir().expect("a scratch folder").keep()
}

/// A command for `program`, failing the test with what to install if it is not on the PATH.
pub fn require(program: &str, package: &str) -> Command {
    let path = std::env::var_os("PATH").unwrap_or_default();
    assert!(
        std::env::split_paths(&path).any(|folder| folder.join(program).exists()),
        "this test needs {program}: install the package {package}, or run `make test`"
    );
    Command::new(program)
}

/// A file in the tests' cache, failing the test with the `script` that makes it if it is missing.
pub fn cached(name: &str, script: &str) -> PathBuf {
    let cache = std::env::var_os("BERTH_TEST_CACHE").unwrap_or("/var/cache/berth-test".into());
    let file = PathBuf::from(cache).join(name);
    assert!(file.exists(), "this test needs {}: run `sudo scripts/{script}`", file.display());
    file
}

/// Runs `command`, which must succeed, and returns what it printed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = match command.output() {
        Ok(output) => output,
        Err(error) => panic!("cannot start {command:?}: {error}"),
    };
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout
}

/// Runs a shell script, which must succeed, and returns what it printed.
#[track_caller]
pub fn sh(script: &str) -> String {
    run(Command::new("sh").args(["-euc", script]))
}

/// Waits until `probe` returns `Ok`. On a timeout the test fails with the last `Err`.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Result<T, String>) -> T {
    let began = Instant::now();
    loop {
        match probe() {
            Ok(value) => return value,
            Err(last) => {
                assert!(began.elapsed() < PATIENCE, "timed out waiting for {what}: {last}")
            }
        }
        std::thread::sleep((began.elapsed() / 10).max(Duration::from_millis(10)));
    }
}
