//! The same join, against a control plane that the real kubeadm has set up.

use berth_rig::{eventually, require, run, scratch, sealed};

use super::{Machine, assert_undisturbed, await_output, serve, switch};
use crate::kube::Kube;

/// kubeadm's own certificates, kubeconfigs and arguments. Its static pods run as plain processes.
const CONTROL_PLANE: &str = r#"
mount -t overlay -o lowerdir=/etc,upperdir=$PWD/upper,workdir=$PWD/work overlay /etc
for phase in "certs all" "kubeconfig all" "etcd local" "control-plane all"; do
    kubeadm init phase $phase --config kubeadm.yaml >>kubeadm.log 2>&1
done
for program in etcd kube-apiserver kube-controller-manager kube-scheduler; do
    flags=$(sed -n 's/^    - \(--.*\)/\1/p' /etc/kubernetes/manifests/$program.yaml | grep -v -e feature-gates -e watch-progress)
    $PROGRAMS/$program $flags >$program.log 2>&1 &
done
"#;

const CONFIG: &str = "\
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.254}
nodeRegistration: {name: upstream, criSocket: unix:///run/none.sock}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
networking: {podSubnet: 10.244.0.0/16}
";

#[test]
#[ignore = "it needs kubeadm: run make test-machines"]
fn a_machine_joins_a_cluster_of_kubeadm() {
    sealed(|| {
        switch();
        let (worker, folder) = (Machine::new("w1", 11), scratch());
        let kubeadm = |words: &str| {
            run(require("kubeadm", "kubeadm").args(words.split(' ')).current_dir(&folder))
        };
        kubeadm("version");
        std::fs::write(folder.join("kubeadm.yaml"), CONFIG).unwrap();
        let mut script = std::process::Command::new("sh");
        script.args(["-ec", &format!("mkdir upper work\n{CONTROL_PLANE}")]).current_dir(&folder);
        run(script.env("PROGRAMS", &worker.programs));
        let kube = Kube {
            kubeconfig: "/etc/kubernetes/super-admin.conf".into(),
            programs: worker.programs.clone(),
        };
        await_output(&kube, "get serviceaccount default -o name", "serviceaccount/default");
        for phase in ["upload-config kubeadm", "bootstrap-token"] {
            kubeadm(&format!("init phase {phase} --config kubeadm.yaml"));
        }

        // Without the role, pods would have no Services, so the node says what to run.
        let invitation = kubeadm("token create --print-join-command").replace("kubeadm ", "");
        let said = crate::host::parts(worker.berth(&invitation).output().unwrap());
        assert!(said.0 == 0 && said.2.contains("berth manifests | kubectl apply -f -"), "{said:?}");
        kube.apply(worker.run("manifests"));

        let pod = serve(&kube, "w1");
        kube.run("expose pod on-w1 --port=80");
        await_output(
            &kube,
            "exec on-w1 -- timeout 5 wget -qO- on-w1.default.svc.cluster.local",
            "w1",
        );
        worker.run(&format!("{invitation} --service-proxy kube-proxy"));
        assert_undisturbed(&kube, &pod);
        eventually("its one certificate", || match kube.run("get csr --no-headers") {
            all if all.lines().count() == 1 && all.contains("system:bootstrap:") => Ok(()),
            all => Err(all),
        });
        worker.run("reset --yes");
    });
}
