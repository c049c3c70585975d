//! A validating webhook in a pod: nginx ends TLS, and a CGI script beside it judges.

use berth_rig::images::{BUSYBOX, NGINX};
use berth_rig::{eventually, scratch, sh};
use serde_json::{Value, json};

use crate::host::{feed, parts, shell};
use crate::kube::Kube;

const NGINX_CONFIG: &str = "daemon off; events {} http { server {
    listen 8443 ssl; ssl_certificate /tls/tls.crt; ssl_certificate_key /tls/tls.key;
    location / { proxy_pass http://127.0.0.1:9000; }
} }";

const JUDGE: &str = r#"#!/bin/sh
review=$(head -c "$CONTENT_LENGTH")
uid=$(echo "$review" | sed 's/.*"request":{"uid":"\([^"]*\)".*/\1/')
case $review in *'"cargo":"contraband"'*) allowed=false ;; *) allowed=true ;; esac
printf 'Content-Type: application/json\r\n\r\n'
printf '{"apiVersion":"admission.k8s.io/v1","kind":"AdmissionReview","response":'
printf '{"uid":"%s","allowed":%s,"status":{"message":"no contraband"}}}' "$uid" $allowed
"#;

pub fn check(kube: &Kube) {
    kube.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "judge"},
        "spec": {"selector": {"app": "judge"}, "ports": [{"port": 443, "targetPort": 8443}]}}));
    let address = kube.run("get service judge -o jsonpath={.spec.clusterIP}");
    let authority = start(kube, &address);

    let by_name =
        json!({"service": {"namespace": "default", "name": "judge", "path": "/cgi-bin/judge"}});
    let by_address = json!({"url": format!("https://{address}/cgi-bin/judge")});
    for (way, mut client) in [("by-name", by_name), ("by-address", by_address)] {
        client["caBundle"] = authority.as_str().into();
        let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]});
        kube.apply(json!({"apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration", "metadata": {"name": way},
            "webhooks": [{"name": format!("{way}.judge.test"), "clientConfig": client, "rules": [rule],
                "objectSelector": {"matchLabels": {"way": way}},
                "sideEffects": "None", "admissionReviewVersions": ["v1"]}]}));

        let create = |cargo: &str| {
            let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"cargo": cargo},
                "metadata": {"generateName": "crate-", "labels": {"way": way}}});
            parts(feed(&mut kube.kubectl(&["create", "-f", "-"]), map.to_string()))
        };
        let refusal = format!("\"{way}.judge.test\" denied the request: no contraband");
        eventually(&refusal, || match create("contraband") {
            (1, _, said) if said.contains(&refusal) => Ok(()),
            other => Err(format!("{other:?}")),
        });
        let (status, _, said) = create("tea");
        assert_eq!(status, 0, "{said}");
    }
}

/// Returns the server's certificate, in base64.
fn start(kube: &Kube, address: &str) -> String {
    let folder = scratch().display().to_string();
    let authority = sh(&format!(
        "cd {folder}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
         -keyout key -out crt -subj /CN=judge \
         -addext subjectAltName=DNS:judge.default.svc,IP:{address}; base64 -w0 crt"
    ));
    kube.run(&format!("create secret tls judge --cert={folder}/crt --key={folder}/key"));
    kube.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "judge"},
        "data": {"nginx.conf": NGINX_CONFIG, "judge": JUDGE}}));

    let mount = |name: &str, path: &str| -> Value { json!({"name": name, "mountPath": path}) };
    let containers = json!([
        {"name": "tls", "image": NGINX, "command": ["nginx", "-c", "/files/nginx.conf"],
            "volumeMounts": [mount("files", "/files"), mount("tls", "/tls")]},
        {"name": "judge", "image": BUSYBOX, "command": shell("httpd -f -p 9000 -h /www"),
            "volumeMounts": [mount("files", "/www/cgi-bin")]},
    ]);
    let volumes = json!([
        {"name": "files", "configMap": {"name": "judge", "defaultMode": 0o755}},
        {"name": "tls", "secret": {"secretName": "judge"}},
    ]);
    kube.apply(json!({"apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": "judge", "labels": {"app": "judge"}},
        "spec": {"nodeName": "dev-node-1", "containers": containers, "volumes": volumes}}));
    authority
}
