//! Arktos's manifests, and the plain ones that they become.

use berth_manifest::arktos::{Converted, convert};
use berth_manifest::{Errors, objects, parse};
use serde_json::{Value, json};

const EXAMPLE: &str = include_str!("data/arktos.yaml");

fn converted(yaml: &str) -> Result<Converted, Errors> {
    convert(parse("vm.yaml", yaml.as_bytes()).unwrap())
}

/// A pod with more `fields` in its spec, on line 5, and in its machine, on line 9.
fn pod(spec: &str, machine: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: a}}\nspec:\n  {spec}\n  virtualMachine:\n    \
        name: vm\n    image: i\n    {machine}\n"
    )
}

/// The plain pod, which must be valid, and the warnings.
fn plain(yaml: &str) -> (Value, String) {
    let Converted { mut documents, warnings, .. } = converted(yaml).unwrap();
    objects(&documents, "default").unwrap();
    (documents.remove(0).value, warnings.iter().map(ToString::to_string).collect())
}

#[test]
fn the_example_becomes_a_plain_pod() {
    let resources = json!({"cpu": "1", "memory": "1Gi"});
    let expected = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "vm1", "namespace": "kube-system", "annotations": {
            "VirtletCPUModel": "host-model",
            "VirtletSSHKeys": "ssh-ed25519 AAAA... user@example\n",
            "berth/vm-key-pair": "example",
        }},
        "spec": {
            "runtimeClassName": "vm",
            "containers": [{
                "name": "vm",
                "image": "images.example/cirros/0.5.1/cirros-0.5.1-x86_64-disk.img",
                "imagePullPolicy": "IfNotPresent",
                "resources": {"limits": resources, "requests": resources},
                "stdin": true,
                "tty": true,
            }],
            "volumes": [{"name": "berth-key-pair", "secret": {"secretName": "example", "optional": true}}],
        },
    });
    assert_eq!(plain(EXAMPLE), (expected.clone(), String::new()));
    assert_eq!(plain(&expected.to_string()).0, expected);
}

#[test]
fn a_key_pair_is_missed_unless_the_files_bring_it() {
    let missed = |namespace: &str| {
        let secret =
            format!("{{kind: Secret, metadata: {{name: example, namespace: {namespace}}}}}");
        let pairs = converted(&format!("{EXAMPLE}---\n{secret}")).unwrap().key_pairs;
        pairs.iter().map(|pair| pair.warning.to_string()).collect::<String>()
    };
    assert_eq!(missed("kube-system"), "");
    assert!(missed("other").starts_with("vm.yaml:14: spec.virtualMachine.keyPairName: no Secret"));
}

#[test]
fn each_field_has_its_plain_form() {
    let annotation = |key: &str| format!("/metadata/annotations/{}", key.replace('/', "~1"));
    let (data, script) = ("VirtletCloudInitUserData", "VirtletCloudInitUserDataScript");
    for (machine, pointer, value) in [
        ("publicKey: ssh-rsa A", annotation("VirtletSSHKeys"), json!("ssh-rsa A")),
        ("userData: YTogYg==", annotation(data), json!("a: b")),
        ("userData: WVRvZ1lnPT0=", annotation(data), json!("a: b")),
        ("cloudInitUserDataScript: '#!/bin/sh'", annotation(script), json!("#!/bin/sh")),
        ("powerSpec: Shutdown", annotation("berth/vm-power"), json!("Stopped")),
        ("shutdownBehavior: terminate", "/spec/restartPolicy".into(), json!("Never")),
        ("shutdownBehavior: stop", "/spec/restartPolicy".into(), json!("OnFailure")),
        ("bootVolume: root", "/spec/containers/0/volumeDevices/0/devicePath".into(), json!("/")),
        (
            "resizePolicy: [{resourceName: cpu, policy: RestartContainer}]",
            "/spec/containers/0/resizePolicy/0/restartPolicy".into(),
            json!("RestartContainer"),
        ),
    ] {
        let volumes = "volumes: [{name: root, persistentVolumeClaim: {claimName: root}}]";
        let (plain, warnings) = plain(&pod(volumes, machine));
        assert_eq!((plain.pointer(&pointer), &*warnings), (Some(&value), ""), "{machine}");
    }
}

#[test]
fn a_template_is_converted_too() {
    let (deployment, warnings) = plain(
        "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: a, tenant: system}\nspec:
  selector: {matchLabels: {a: b}}
  template:
    metadata: {labels: {a: b}}
    spec:
      nics: [{name: eth0}]
      virtualMachine: {name: vm, image: i, publicKey: k, shutdownBehavior: stop}",
    );
    assert_eq!(deployment["spec"]["template"]["spec"]["runtimeClassName"], "vm");
    assert!(
        warnings.starts_with("vm.yaml:10: spec.template.spec.virtualMachine.shutdownBehavior: ig")
    );
}

#[test]
fn what_cannot_be_honoured_is_named_at_its_line() {
    for (spec, machine, expected) in [
        ("vpc: [blue]", "", "5: spec.vpc: expected a string"),
        ("nics: [{portId: a}]", "", "5: spec.nics[0].portId: berth cannot"),
        ("nics: [{}, {}]", "", "5: spec.nics[1]: berth cannot"),
        ("nics: eth0", "", "5: spec.nics: expected a list"),
        ("containers: [{name: a}]", "", "5: spec.containers: berth cannot"),
        ("runtimeClassName: runc", "", "5: spec.runtimeClassName: berth cannot"),
        ("restartPolicy: Always", "shutdownBehavior: terminate", "9: VM.shutdownBehavior: berth"),
        ("", "powerSpec: Suspended", "9: VM.powerSpec: berth cannot"),
        ("", "trustedImageCertificate: [a]", "9: VM.trustedImageCertificate: berth cannot"),
        ("", "userData: '#!/bin/sh'", "9: VM.userData: expected text in base64"),
        ("", "publicKey: [a]", "9: VM.publicKey: expected a string"),
        ("", "keypairName: a", "9: VM.keypairName: unknown field; did you mean \"keyPairName\"?"),
        ("", "resources: {limits: {cpu: lots}}", "9: VM.resources.limits.cpu: \"lots\" is not a"),
    ] {
        let outcome =
            converted(&pod(spec, machine)).and_then(|it| objects(&it.documents, "default"));
        let errors = outcome.unwrap_err().to_string().replace("spec.virtualMachine", "VM");
        assert!(errors.starts_with(&format!("vm.yaml:{expected}")), "{errors}");
    }
}

#[test]
fn a_tenant_is_noted_and_a_place_in_its_vpc_becomes_annotations() {
    let blue = converted(&EXAMPLE.replace("tenant: system", "tenant: blue")).unwrap();
    assert_eq!(blue.tenants, [Some("blue".into())]);
    assert_eq!(blue.documents[0].value["metadata"].get("tenant"), None);
    assert!(blue.needs_tenants[0].to_string().starts_with("vm.yaml:6: metadata.tenant: berth can"));

    let (plain, _) = plain(&pod("vpc: a\n  nics: [{subnetName: b, ipAddress: 10.0.0.9}]", ""));
    let expected =
        json!({"mizar.com/vpc": "a", "mizar.com/subnet": "b", "berth/address": "10.0.0.9"});
    assert_eq!(plain["metadata"]["annotations"], expected);
}
