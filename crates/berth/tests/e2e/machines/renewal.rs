//! Certificates that last a minute and a half, and a cluster that outlasts them.

use berth_rig::{eventually, require, sealed, sh};

use super::refusals::refused;
use super::{Machine, assert_undisturbed, serve, switch};
use crate::download::failure;

impl Machine {
    fn has_expired(&self, certificate: &str) -> bool {
        let path = berth_rig::scratch().join("certificate");
        std::fs::write(&path, certificate).unwrap();
        self.sh(&format!("openssl x509 -in {} -checkend 0 || true", path.display()))
            .contains("will expire")
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.file(&format!("pki/{file}"))).unwrap()
    }

    /// Longer than one wait of the rig.
    fn await_expiry(&self, certificate: &str) {
        for _ in 0..120 {
            if self.has_expired(certificate) {
                return;
            }
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
        panic!("it never expired");
    }
}

#[test]
#[ignore = "it waits for certificates to expire: run make test-machines"]
fn certificates_renew_themselves_and_an_expired_node_joins_again() {
    sealed(|| {
        switch();
        let [server, worker, sleeper] =
            [("s1", 1), ("w1", 11), ("w2", 12)].map(|(name, number)| Machine::new(name, number));
        server.run("init --certificate-lifetime 90s");
        let invitation = server.run("token");
        let with_clock = |time: &str, line: &str| {
            require("faketime", "faketime");
            let mut berth = worker.command("faketime");
            failure(
                berth
                    .args(["-f", time, env!("CARGO_BIN_EXE_berth")])
                    .args(line.split_whitespace())
                    .env("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            )
        };
        for (said, words) in [
            (with_clock("-2h", invitation.trim_start_matches("berth ")), "s behind the server's"),
            (with_clock("@2020-01-01 00:00:00", "init"), "clock says 2020-01-01"),
        ] {
            assert!(said.contains(words) && said.contains("timedatectl"), "{said}");
        }
        sleeper.run(&invitation);
        worker.run(&invitation);
        let pods = ["s1", "w1", "w2"].map(|node| serve(&server.kube(), node));
        sh(&format!("kill -9 {} {}", sleeper.pid("agent"), sleeper.pid("node")));

        let files = [
            (&server, "api.crt"),
            (&server, "etcd.crt"),
            (&worker, "node-client.pem"),
            (&worker, "node-serving.pem"),
        ];
        for (machine, file) in files.map(|(machine, file)| (machine, machine.read(file))) {
            machine.await_expiry(&file);
        }
        assert!(files.iter().all(|(machine, file)| !machine.has_expired(&machine.read(file))));
        pods[..2].iter().for_each(|pod| assert_undisturbed(&server.kube(), pod));

        refused(&sleeper, "join", &["certificate has expired", "berth token"]);
        // The server may be in the middle of its next renewal.
        eventually("it to join again", || {
            let output = sleeper.berth(&invitation).output().unwrap();
            output.status.success().then_some(()).ok_or(format!("{output:?}"))
        });
        assert_undisturbed(&server.kube(), &pods[2]);
    });
}
