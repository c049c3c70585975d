//! A host that is a privileged container: its root is an overlay, and it has no systemd.

use std::process::Command;

use berth_rig::{images, run, scratch, sealed, sh};

use crate::host::Host;
use crate::kube::programs;

/// Switches to a root that is an overlay, in which the default state folder then lies.
const ENTER: &str = r#"
mkdir lower upper work root
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay root
mkdir -p root/old root/run root/root root/tmp root/var/lib root/opt/berth root/opt/programs
for top in bin dev etc lib lib64 proc sbin sys usr; do
    if [ -L /$top ]; then cp -P /$top root/
    elif [ -d /$top ]; then mkdir root/$top; mount --rbind /$top root/$top
    fi
done
mount --bind "$(dirname "$1")" root/opt/berth
mount --bind "$2" root/opt/programs
cp image.tar root/
cd root
pivot_root . old
umount -l /old
export PATH=/opt/berth:/opt/programs:$PATH HOME=/root TMPDIR=/tmp
"#;

const JOB: &str = r#"
berth image import /image.tar >&2
berth cluster create ci --control-plane-dir /opt/programs --merge-kubeconfig --no-ingress 2>&1
kubectl run job --image localhost/trimmed:test --restart Never -- \
    sh -c 'test ! -e /bin/wget && echo written >/file && cat /file'
kubectl wait pod/job --for 'jsonpath={.status.phase}=Succeeded' --timeout 60s
kubectl logs job
berth cluster delete ci
test ! -e ~/.kube/config -a ! -e /var/lib/berth/clusters/ci
"#;

#[test]
fn a_cluster_runs_pods_on_an_overlay_root_with_the_default_state_folder() {
    sealed(|| {
        let folder = scratch();
        // Its second layer deletes a file, which takes a mark that an overlay cannot hold.
        sh(&format!(
            "cd {}; mkdir -p base/bin trim/bin; cp $(command -v busybox) base/bin/
            for name in sh cat wget; do ln -s busybox base/bin/$name; done
            touch trim/bin/.wh.wget; tar cf base.tar -C base .; tar cf trim.tar -C trim .",
            folder.display()
        ));
        let layout = images::Layout::new(&folder.join("layout"), "localhost/trimmed:test");
        ["base.tar", "trim.tar"].iter().for_each(|layer| layout.add_layer(&folder.join(layer)));
        layout.configure(&["--config.env", "PATH=/bin"]);
        layout.save(&folder.join("image.tar"));

        let mut container = Command::new("unshare");
        container.args(["--mount", "sh", "-euc", &format!("{ENTER}{JOB}"), "sh"]);
        container.arg(env!("CARGO_BIN_EXE_berth")).arg(programs(&Host { state: scratch() }));
        let said = run(container.env_remove("BERTH_STATE_DIR").current_dir(&folder));
        assert!(said.contains("is kept in memory") && said.contains("\nwritten\n"), "{said}");
    });
}
