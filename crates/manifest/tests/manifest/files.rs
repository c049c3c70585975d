//! Files and folders.

use std::fs;

/// Reads `inputs` from a folder that holds `files`. Expects the objects' origins, or the errors.
#[track_caller]
fn check(files: &[(&str, &str)], inputs: &[&str], expected: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let inputs: Vec<_> = inputs.iter().map(|input| folder.path().join(input)).collect();
    let lines: Vec<_> = match berth_manifest::read(&inputs) {
        Ok(documents) => documents.iter().map(|document| document.origin.to_string()).collect(),
        Err(errors) => errors.iter().map(ToString::to_string).collect(),
    };
    let prefix = format!("{}/", folder.path().display());
    assert_eq!(lines.iter().map(|line| line.replace(&prefix, "")).collect::<Vec<_>>(), expected);
}

#[test]
fn a_folder_gives_its_own_manifests_in_name_order() {
    check(
        &[
            ("app/c.yaml", "a: 1\n---\na: 2"),
            ("app/a.json", "{}"),
            ("app/b.yml", "a: 1"),
            ("app/empty.yaml", ""),
            ("app/README.md", "["),
            ("app/old.yaml/a.yaml", "["),
            ("any.name", "a: 1"),
        ],
        &["app", "any.name"],
        &["app/a.json:1", "app/b.yml:1", "app/c.yaml:1", "app/c.yaml:3", "any.name:1"],
    );
}

#[test]
fn every_bad_input_is_named() {
    check(
        &[("good.yaml", "a: 1"), ("notes/a.txt", ""), ("bad.yaml", "a")],
        &["absent.yaml", "good.yaml", "notes", "bad.yaml"],
        &[
            "absent.yaml: cannot read: No such file or directory (os error 2)",
            "notes: cannot read: the folder has no .yaml, .yml or .json file",
            "bad.yaml:1: expected a Kubernetes object, with apiVersion and kind",
        ],
    );
}

#[test]
fn endless_input_is_refused() {
    check(&[], &["/dev/zero"], &["/dev/zero: larger than the limit of 32 MiB"]);
}
