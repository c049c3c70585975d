//! A sealed host with berth on it, as a user of `berth run` has it.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use berth_rig::{eventually, images, run, scratch, sh};
use serde_json::{Value, json};

pub struct Host {
    pub state: PathBuf,
}

/// A pod whose one container, `main`, runs `script` in busybox and stops at once when asked.
/// `patch` is merged into the pod's spec, and its `container` into that container.
pub fn pod(name: &str, script: &str, mut patch: Value) -> Value {
    let mut container = json!({"name": "main", "image": images::BUSYBOX, "command": shell(script)});
    let own = patch.as_object_mut().unwrap().remove("container").unwrap_or(json!({}));
    container.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    let mut spec = json!({"restartPolicy": "Never", "containers": [container]});
    spec.as_object_mut().unwrap().extend(patch.as_object().unwrap().clone());
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
}

/// A command that runs `script` and exits on SIGTERM, which a container's first process ignores
/// by default.
pub fn shell(script: &str) -> Value {
    json!(["sh", "-c", format!("trap 'exit 0' TERM; ({script}) & wait $!")])
}

/// Runs `command` with `input` on its standard input.
pub fn feed(command: &mut Command, input: impl AsRef<[u8]>) -> Output {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    let (mut stdin, input) = (child.stdin.take().unwrap(), input.as_ref().to_vec());
    std::thread::spawn(move || stdin.write_all(&input));
    child.wait_with_output().unwrap()
}

/// The exit status, standard output and standard error.
pub fn parts(output: Output) -> (i32, String, String) {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    (output.status.code().unwrap_or(-1), text(&output.stdout), text(&output.stderr))
}

#[track_caller]
pub fn succeeded(output: Output) -> String {
    let (status, stdout, stderr) = parts(output);
    assert_eq!(status, 0, "{stdout}{stderr}");
    stdout
}

/// Waits until the value at the JSON `pointer` of `object()` is `expected`, and returns the object.
#[track_caller]
pub fn await_field(object: impl Fn() -> Value, pointer: &str, expected: impl Into<Value>) -> Value {
    let expected = expected.into();
    eventually(&format!("{pointer} to be {expected}"), || match object() {
        found if found.pointer(pointer) == Some(&expected) => Ok(found),
        found => Err(format!("{:#}", found["status"])),
    })
}

/// The processes whose command line has `words` in a row.
pub fn pids(words: &[&str]) -> Vec<u32> {
    let has_them = |pid: &u32| {
        let line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let line = String::from_utf8_lossy(&line).into_owned();
        line.split('\0').collect::<Vec<_>>().windows(words.len()).any(|found| found == words)
    };
    let entries = std::fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(has_them).collect()
}

/// Kills the one process whose command line has `words`, and waits until it is gone.
#[track_caller]
pub fn kill(words: &[&str]) {
    // It may be yet to start, and a child that it forks has its command line for a moment.
    let pid = eventually(&format!("one process with {words:?}"), || match pids(words)[..] {
        [pid] => Ok(pid),
        ref found => Err(format!("{found:?}")),
    });
    sh(&format!("kill -9 {pid}"));
    eventually("it to die", || (!pids(words).contains(&pid)).then_some(()).ok_or(String::new()));
}

impl Host {
    /// With `localhost/busybox:test` in its store.
    pub fn new() -> Self {
        let host = Self { state: scratch() };
        run(host.berth(&["image", "import"]).arg(images::busybox_archive(&scratch())));
        host
    }

    pub fn berth(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_berth"));
        command.args(arguments).env("BERTH_STATE_DIR", &self.state);
        command
    }

    /// Runs `manifest` in the foreground.
    pub fn run(&self, manifest: impl ToString) -> Output {
        feed(&mut self.berth(&["run", "-f", "-"]), manifest.to_string())
    }

    #[track_caller]
    pub fn apply(&self, manifest: impl ToString) -> String {
        succeeded(feed(&mut self.berth(&["apply", "-f", "-"]), manifest.to_string()))
    }

    #[track_caller]
    pub fn delete(&self, manifest: impl ToString) -> String {
        succeeded(feed(&mut self.berth(&["delete", "-f", "-"]), manifest.to_string()))
    }

    /// Null if there is no such pod.
    pub fn pod(&self, name: &str) -> Value {
        let output = self.berth(&["get", "pod", name, "-o", "json"]).output().unwrap();
        serde_json::from_slice(&output.stdout).unwrap_or_default()
    }

    #[track_caller]
    pub fn await_field(&self, name: &str, pointer: &str, expected: impl Into<Value>) -> Value {
        await_field(|| self.pod(name), pointer, expected)
    }

    #[track_caller]
    pub fn await_running(&self, name: &str) -> Value {
        self.await_field(name, "/status/phase", "Running")
    }

    #[track_caller]
    pub fn exec(&self, name: &str, script: &str) -> String {
        run(&mut self.berth(&["exec", name, "--", "sh", "-ec", script]))
    }
}
