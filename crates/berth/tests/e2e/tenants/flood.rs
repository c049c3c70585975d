//! A tenant whose API server never stops sending.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use berth_rig::{PATIENCE, sealed};
use serde_json::json;

use super::{address_of, await_page, list, server, service};
use crate::host::Host;
use crate::kube::Kube;

#[test]
#[ignore = "keeps the machine busy: run `make test-tenants`"]
fn one_that_floods_holds_up_no_other() {
    sealed(|| {
        let host = Host::new();
        let system = Kube::create_with(&host, &["--tenants=a"]);
        let (a, is_done) = (system.tenant("a"), AtomicBool::new(false));
        let held = |index| server(&format!("held-{index}"), 0, "a", json!({"hostPID": true}));
        a.apply(list((0..100).map(held)));
        std::thread::scope(|scope| {
            let flood = scope.spawn(|| {
                let began = Instant::now();
                while !is_done.load(Ordering::Relaxed) && began.elapsed() < PATIENCE {
                    a.run(&format!("annotate pods --all --overwrite at={:?}", began.elapsed()));
                }
            });
            for name in ["client", "one", "two", "three"] {
                let front = service(name, json!({"selector": {"app": name}}));
                system.apply(list([server(name, 0, name, json!({})), front]));
                address_of(&system, name);
                await_page(&system, name, name);
            }
            assert!(!flood.is_finished(), "they had to wait for the flood to end");
            is_done.store(true, Ordering::Relaxed);
        });
    });
}
