//! `berth cluster download`, against a local mirror that serves the real packages, well or badly.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use berth_rig::{run, scratch, sealed, sh};

#[test]
fn two_users_share_one_download_that_survives_a_bad_connection() {
    sealed(|| {
        let mirror = Mirror::start(&[Answer::Cut, Answer::Status(503)]);
        let cache = scratch();
        // The executable is bound here because the user may not enter the checkout.
        let (at, berth) = (cache.display(), env!("CARGO_BIN_EXE_berth"));
        sh(&format!("chown 4321 {at}; touch /run/berth; mount --bind '{berth}' /run/berth"));
        let start = || {
            let mut command = download("/run/berth", &cache, &mirror.url);
            command.uid(4321).gid(4321).stdout(Stdio::piped()).spawn().unwrap()
        };
        let [first, second] = [start(), start()].map(|child| child.wait_with_output().unwrap());
        assert!(first.status.success() && second.status.success());
        assert_eq!(first.stdout, second.stdout);
        assert_eq!(mirror.requests().len(), 2 + 3, "{:?}", mirror.requests());

        let folder = PathBuf::from(String::from_utf8(first.stdout).unwrap().trim_end());
        assert!(folder.starts_with(&cache));
        let version = |program, argument| run(Command::new(folder.join(program)).arg(argument));
        assert!(version("etcd", "--version").contains("3.4.16"));
        assert!(version("kubectl", "options").contains("--kubeconfig"));
        for program in ["kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
            assert!(version(program, "--version").contains("v1.34.3"));
        }
    });
}

#[test]
fn a_bad_download_says_why_and_leaves_the_cache_clean() {
    sealed(|| {
        let check = |answers: &[Answer], reason: &str| {
            let (mirror, cache) = (Mirror::start(answers), scratch());
            let message = failure(&mut download(env!("CARGO_BIN_EXE_berth"), &cache, &mirror.url));
            assert!(
                message.contains(reason) && message.contains("BERTH_CONDA_CHANNEL"),
                "{message}"
            );
            assert_eq!(mirror.requests().len(), answers.len());
            assert_eq!(sh(&format!("find {} -type f", cache.display())), "");
        };
        check(&[Answer::Corrupt], "does not match its checksum");
        check(&[Answer::Status(404)], "404");
        check(&[Answer::Cut; 4], "cannot download etcd");
    });
}

#[test]
fn a_download_goes_through_the_proxy() {
    sealed(|| {
        let proxy = Mirror::start(&[Answer::Status(403)]);
        let channel = "http://127.0.0.1:9/channel/";
        let mut command = download(env!("CARGO_BIN_EXE_berth"), &scratch(), channel);
        assert!(failure(command.env("HTTP_PROXY", &proxy.url)).contains("403"));
        assert!(proxy.requests()[0].starts_with(&format!("{channel}linux-64/etcd-")));
    });
}

/// The cache that `make test` has filled.
pub fn cache() -> PathBuf {
    let cache = std::env::var("BERTH_CACHE_DIR").unwrap_or_else(|_| "/var/cache/berth-test".into());
    assert!(
        Path::new(&cache).join("packages").is_dir(),
        "this test needs the control plane: run `make test`, or \
         `BERTH_CACHE_DIR={cache} berth cluster download`"
    );
    cache.into()
}

/// Runs `command`, which must exit with 1, and returns its standard error.
#[track_caller]
pub fn failure(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(1), "{command:?}: {message}");
    message
}

fn download(berth: &str, cache: &Path, channel: &str) -> Command {
    let mut command = Command::new(berth);
    command.args(["cluster", "download"]).current_dir("/");
    command.env("BERTH_CACHE_DIR", cache).env("BERTH_CONDA_CHANNEL", channel);
    command
}

#[derive(Clone, Copy)]
enum Answer {
    Whole,
    /// The connection closes half way.
    Cut,
    /// One bit is flipped.
    Corrupt,
    Status(u16),
}

struct Mirror {
    url: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mirror {
    /// Serves the cached packages, with `first` as its first answers.
    fn start(first: &[Answer]) -> Self {
        let packages = cache().join("packages");
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::<Mutex<Vec<String>>>::default();
        let (seen, mut answers) = (Arc::clone(&requests), Vec::from(first).into_iter());
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let target = head[0].split(' ').nth(1).unwrap();
                seen.lock().unwrap().push(target.into());
                let answer = answers.next().unwrap_or(Answer::Whole);
                _ = client.write_all(&answer.response(&packages.join(&target[1..])));
            }
        });
        Self { url, requests }
    }

    fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}

impl Answer {
    fn response(self, file: &Path) -> Vec<u8> {
        let (status, mut body) = match self {
            Self::Status(status) => (status, Vec::new()),
            _ => (200, fs::read(file).unwrap()),
        };
        let length = body.len();
        match self {
            Self::Cut => body.truncate(length / 2),
            Self::Corrupt => body[length / 2] ^= 1,
            Self::Whole | Self::Status(_) => {}
        }
        let head =
            format!("HTTP/1.1 {status} -\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
        [head.into_bytes(), body].concat()
    }
}
