//! What a healthy Zun never does, from a script. `make test-zun` has the real one.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::extract::Request;
use berth_rig::sealed;
use serde_json::json;

use super::*;
use crate::lock;

/// A request as `METHOD URI TOKEN MICROVERSION`, and the status and body of its answer.
type Exchange = (&'static str, u16, Value);

fn login() -> Exchange {
    let endpoints = json!([
        {"interface": "admin", "url": "http://127.0.0.1:1"},
        {"interface": "public", "url": "http://127.0.0.1:5000/zun"},
    ]);
    let token = json!({"issued_at": "2001-01-01T00:00:00.000000Z", "expires_at": "2001-01-01T01:00:00Z",
        "project": {"id": "p"}, "catalog": [{"type": "container", "endpoints": endpoints}]});
    ("POST /v3/auth/tokens", 201, json!({"token": token}))
}

/// Each token is the number of the exchange that gave it.
fn check(newest: u32, script: Vec<Exchange>, act: impl AsyncFnOnce(Result<Api, Fault>)) {
    berth_image::tls_provider();
    let opening = [login(), ("GET /zun/v1/ 0", 200, json!({}))];
    let script =
        Arc::new(Mutex::new(VecDeque::from_iter(opening.into_iter().chain(script).enumerate())));
    let left = script.clone();
    let answer = move |request: Request| async move {
        let (number, (expected, status, body)) = lock(&script).pop_front().unwrap();
        let headers =
            ["x-auth-token", "openstack-api-version"].map(|name| request.headers().get(name));
        let headers = headers.iter().flatten().map(|value| format!(" {}", value.to_str().unwrap()));
        let found = format!("{} {}{}", request.method(), request.uri(), String::from_iter(headers));
        assert_eq!(found.replace("container ", ""), expected);
        let newest = ("OpenStack-API-Maximum-Version", format!("container 1.{newest}"));
        let headers =
            [("X-Subject-Token", number.to_string()), ("Retry-After", "0".into()), newest];
        (StatusCode::from_u16(status).unwrap(), headers, body.to_string())
    };
    let variables = [
        ("AUTH_URL", "http://127.0.0.1:5000"),
        ("USER_ID", "u"),
        ("PASSWORD", "p"),
        ("PROJECT_ID", "p"),
    ];
    let variables = variables.map(|(name, value)| (format!("OS_{name}"), value.into())).into();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:5000").await.unwrap();
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        act(Api::connect(Settings::find(None, &variables, "/".as_ref()).unwrap()).await).await;
    });
    assert_eq!(lock(&left).front(), None);
}

fn page(uuids: &[&str], has_next: bool) -> Value {
    let capsules = Vec::from_iter(uuids.iter().map(|uuid| json!({"uuid": uuid})));
    json!({"capsules": capsules, "next": has_next.then_some("http://127.0.0.1:1/wrong")})
}

#[test]
fn a_listing_outlasts_a_failure_a_revoked_token_and_a_deleted_marker() {
    sealed(|| {
        let script = vec![
            ("GET /zun/v1/capsules/ 0 1.34", 503, json!({})),
            ("GET /zun/v1/capsules/ 0 1.34", 200, page(&["a", "b"], true)),
            ("GET /zun/v1/capsules/?marker=b 0 1.34", 401, json!({})),
            login(),
            ("GET /zun/v1/capsules/?marker=b 5 1.34", 404, json!({})),
            ("GET /zun/v1/capsules/?marker=a 5 1.34", 200, page(&["c"], false)),
        ];
        check(34, script, async |api| {
            let listed = api.unwrap().list().await.unwrap();
            assert_eq!(Vec::from_iter(listed.iter().map(|it| &it.uuid)), ["a", "c"]);
        });
    });
}

#[test]
fn a_creation_is_sent_once_and_a_name_stays_one_segment() {
    sealed(|| {
        let script = vec![
            ("POST /zun/v1/capsules/ 0 1.37", 504, json!({})),
            ("DELETE /zun/v1/capsules/a%2Fb%3Fc 0 1.37", 404, json!({})),
        ];
        check(40, script, async |api| {
            let api = api.unwrap();
            assert!(api.create(&json!({})).await.unwrap().is_passing());
            assert_eq!(api.delete("a/b?c").await, Ok(()));
        });
    });
}

#[test]
fn a_password_that_is_refused_is_not_tried_again_at_once() {
    sealed(|| {
        let refusal = ("POST /v3/auth/tokens", 401, json!({"error": {"message": "Locked."}}));
        check(40, vec![("GET /zun/v1/capsules/ 0 1.37", 401, json!({})), refusal], async |api| {
            let api = api.unwrap();
            for _ in 0..2 {
                let fault = api.list().await.err().unwrap();
                assert_eq!(fault.code, Code::ProviderLoginFailed);
                assert!(fault.to_string().contains("401 Unauthorized: Locked. Fix: "), "{fault}");
            }
        });
    });
}

#[test]
fn an_old_zun_is_refused() {
    sealed(|| {
        check(31, vec![], async |api| assert_eq!(api.err().unwrap().summary, "this Zun is too old"))
    });
}
