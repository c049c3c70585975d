//! The protocol, against scripts. One test, since a script cannot be run while another thread's
//! fork holds it open for writing.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use berth_fault::Code;
use serde_json::{Value, json};

use crate::{Attachment, Caller, Config, Folders, Pod, Version};

/// Logs its name and its request, does what its config says, and gives its name as the result.
const PLUGIN: &str = r#"#!/bin/sh
request=$(cat); name=${0##*/}
printf '["%s %s", %s]\n' $CNI_COMMAND $name "$request" >>$CNI_PATH/calls
case $request in
    *hang*) echo waiting >&2; sleep 600 ;;
    *daemon*) sleep 5 & ;;
    *refuse*) echo '{"code": 1, "msg": "incompatible CNI versions"}'; exit 1 ;;
    *delegate*) echo '{"code": 999, "msg": "failed to find plugin \"absent\" in path"}'; exit 1 ;;
esac
echo "{\"from\": \"$name\"}"
"#;

#[tokio::test]
async fn a_chain_is_called_as_the_specification_says() {
    let root = tempfile::tempdir().unwrap();
    let folders = Folders { config: root.path().into(), programs: vec![root.path().into()] };
    for name in ["one", "two"] {
        fs::write(root.path().join(name), PLUGIN).unwrap();
        fs::set_permissions(root.path().join(name), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let config = |mode: &str| -> Config {
        let two = json!({"type": "two", "capabilities": {"mac": true, "dns": false}});
        let plugins = json!([{"type": "one", "mode": mode}, two]);
        let file = json!({"cniVersion": "1.1.0", "name": "n", "plugins": plugins});
        fs::write(root.path().join("n.conflist"), file.to_string()).unwrap();
        folders.choose().unwrap()
    };
    let calls = || -> Vec<String> {
        let log = fs::read_to_string(root.path().join("calls")).unwrap();
        fs::remove_file(root.path().join("calls")).unwrap();
        let brief = |line| {
            let (call, request): (String, Value) = serde_json::from_str(line).unwrap();
            format!("{call} {} {}", request["prevResult"]["from"], request["runtimeConfig"])
        };
        log.lines().map(brief).collect()
    };
    let caller = Caller { folders: &folders, deadline: Duration::from_secs(60), on_stall: None };
    let offered = serde_json::from_value(json!({"mac": "m", "dns": "d"})).unwrap();
    let mut attachment = Attachment::new(Pod::default(), config(""), offered);

    attachment.result = Some(caller.add(&config("daemon"), &attachment).await.unwrap());
    assert_eq!(calls(), ["ADD one null null", r#"ADD two "one" {"mac":"m"}"#]);
    caller.delete(&config(""), &attachment).await.unwrap();
    assert_eq!(calls(), [r#"DEL two "two" {"mac":"m"}"#, r#"DEL one "two" null"#]);

    // What an older version lacks is not sent.
    let old = Config { version: "0.3.1".parse::<Version>().unwrap(), ..config("") };
    caller.check(&Attachment { config: Some(old.clone()), ..attachment.clone() }).await.unwrap();
    caller.status(&old).await.and(caller.collect(&old, &[]).await).unwrap();
    caller.delete(&old, &attachment).await.unwrap();
    assert_eq!(calls(), [r#"DEL two null {"mac":"m"}"#, "DEL one null null"]);

    // GC goes on past a failure, and ADD does not.
    let refused = caller.collect(&config("refuse"), &[]).await.unwrap_err();
    assert_eq!((refused.code, calls().len()), (Code::CniConfigInvalid, 2));
    let missing = caller.add(&config("delegate"), &attachment).await.unwrap_err();
    assert_eq!((missing.code, calls().len()), (Code::CniPluginNotInBinDir, 1));

    let hasty = Caller { deadline: Duration::from_millis(200), ..caller };
    let hung = hasty.add(&config("hang"), &attachment).await.unwrap_err();
    assert_eq!(hung.summary, "the plugin one was killed after 200ms without answering ADD");
}
