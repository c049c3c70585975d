//! PostgreSQL, from Debian's packages, on a new cluster's default storage.

use berth_rig::{images, run, sealed};
use serde_json::json;

use crate::host::Host;
use crate::kube::Kube;
use crate::storage::stateful_set;

#[test]
#[ignore = "its image takes minutes to build: run make test-postgres"]
fn rows_survive_deleting_the_pod() {
    sealed(|| {
        let host = Host::new();
        run(host.berth(&["image", "import"]).arg(images::postgres_archive()));
        let kube = Kube::create(&host);
        let start = "[ -e $PGDATA/PG_VERSION ] || initdb --no-sync; exec postgres";
        let container = json!({
            "name": "main",
            "image": images::POSTGRES,
            "command": ["sh", "-ec", start],
            "env": [{"name": "PGDATA", "value": "/data/postgres"}],
            "readinessProbe": {"exec": {"command": ["pg_isready"]}, "periodSeconds": 1, "timeoutSeconds": 10},
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        });
        // PostgreSQL refuses a folder that its group may write to, as the default policy would
        // leave it for the second pod.
        let security = json!({"fsGroup": 2000, "fsGroupChangePolicy": "OnRootMismatch"});
        kube.apply(stateful_set(
            "db",
            json!({"securityContext": security, "containers": [container]}),
        ));
        let sql = |statement: &str| {
            kube.await_field("pod/db-0", "/status/containerStatuses/0/ready", true);
            run(&mut kube.kubectl(&["exec", "db-0", "--", "psql", "-Atc", statement]))
        };

        sql("create table kept as select generate_series(1, 1000) as n");
        kube.replace_pod("db-0");
        assert_eq!(sql("select count(*), sum(n) from kept"), "1000|500500\n");
    });
}
