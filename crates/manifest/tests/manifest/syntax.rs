//! YAML and JSON, as people and programs write them.

use berth_manifest::{FieldPath, parse};
use serde_json::{Value, json};

#[track_caller]
fn check(input: impl AsRef<[u8]>, expected: Result<Value, &str>) {
    let values = parse("m", input.as_ref())
        .map(|documents| documents.into_iter().map(|document| document.value).collect::<Value>())
        .map_err(|errors| errors.to_string());
    let shown = String::from_utf8_lossy(input.as_ref());
    assert_eq!(values, expected.map_err(str::to_owned), "for {shown:.200}");
}

#[test]
fn scalars_resolve_as_in_kubectl() {
    for (yaml, value) in [
        (
            "[yes, On, y, NO, off, yEs, 'yes']",
            json!([true, true, true, false, false, "yEs", "yes"]),
        ),
        ("[~, null, '', !!str null]", json!([null, null, "", "null"])),
        (
            "[0644, 0o644, 0x1F, 0b11, 1_000, -012, +1, 089]",
            json!([420, 420, 31, 3, 1000, -10, 1, 89]),
        ),
        ("[0.5, .5, 2.0, 1e3, !!int '7']", json!([0.5, 0.5, 2, 1000, 7])),
        ("[1.2.3, 12:30, 2025-01-31, 1Gi]", json!(["1.2.3", "12:30", "2025-01-31", "1Gi"])),
        ("[-inf, 1e999, 0x, 0x+1, _1]", json!(["-inf", "1e999", "0x", "0x+1", "_1"])),
    ] {
        check(format!("a: {yaml}"), Ok(json!([{ "a": value }])));
    }
}

#[test]
fn documents_and_lists_are_flattened() {
    check(
        "---\n# none\n---\na: 1 # one\n...\n---\n\n---\nb: 2\n---\n",
        Ok(json!([{"a": 1}, {"b": 2}])),
    );
    check(
        "kind: List\nitems: [{a: 1}, {kind: List, items: [{b: 2}]}]",
        Ok(json!([{"a": 1}, {"b": 2}])),
    );
    check(
        "apiVersion: v1\nkind: PodList\nitems: [{}]",
        Ok(json!([{"apiVersion": "v1", "kind": "Pod"}])),
    );
    check("kind: AllowList", Ok(json!([{"kind": "AllowList"}])));
    check("kind: List\nitems: []", Err("m: no objects found"));
    check("# nothing\n---\n", Err("m: no objects found"));
    check("", Err("m: no objects found"));
    check("kind: List\nitmes: []", Err("m:1: items: expected a list of objects"));
    check("a: 1\n---\nhello", Err("m:3: expected a Kubernetes object, with apiVersion and kind"));
    check(
        "[{}]",
        Err(
            "m:1: expected a Kubernetes object, found a list; put `---` between objects, or use `kind: List`",
        ),
    );
}

#[test]
fn aliases_and_merges_expand() {
    let anchors = "p: &p {a: 1, b: 1}\nq: &q {b: 2, c: 2}\n";
    for (yaml, value) in [
        ("*p", json!({"a": 1, "b": 1})),
        ("{<<: *p, a: 3}", json!({"a": 3, "b": 1})),
        ("{a: 3, <<: *p}", json!({"a": 1, "b": 1})),
        ("{<<: [*p, *q]}", json!({"a": 1, "b": 1, "c": 2})),
    ] {
        let expected = json!([{"p": {"a": 1, "b": 1}, "q": {"b": 2, "c": 2}, "r": value}]);
        check(format!("{anchors}r: {yaml}"), Ok(expected));
    }
    check("a: &a [*a]", Err("m:1: a[0]: an alias cannot be inside its own anchor"));
    check("a: {<<: 1}", Err("m:1: a: `<<` takes a mapping, or a list of mappings"));
}

#[test]
fn brackets_and_quotes_may_be_indented_loosely() {
    for yaml in ["[\n    \"x y\",\n  ]", "[\n  x y\n]", "[\"x\n  y\"]"] {
        check(format!("a:\n  b: {yaml}\n"), Ok(json!([{"a": {"b": ["x y"]}}])));
    }
}

#[test]
fn json_in_every_layout() {
    check("{\n\t\"a\":\t[\n\t\t1\n\t]\n}{\"b\":2}\n{}", Ok(json!([{"a": [1]}, {"b": 2}, {}])));
    check(r#"{"a": "\ud83d\ude00\/", "b": "yes"}"#, Ok(json!([{"a": "😀/", "b": "yes"}])));
    check("{\"a\": 1,}\n---\nb: 2", Ok(json!([{"a": 1}, {"b": 2}])));
    check("{\"a\": \"x\"\n\"b\": 2}", Err("m:2: invalid JSON: expected `,` or `}`"));
    check("{\"a\": [1,", Err("m:1: invalid JSON: EOF while parsing a value"));
}

#[test]
fn every_encoding_reads_the_same() {
    let expected = || Ok(json!([{"a": "é\nb\n"}]));
    let text = "\u{feff}a: |\r\n  é\r\n  b\r\n";
    check(text, expected());
    check(format!("---\n{text}"), expected());
    for unit in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<u8> = text.encode_utf16().flat_map(unit).collect();
        check(&bytes, expected());
        check(&bytes[2..], expected());
        check(&bytes[..bytes.len() - 1], Err("m:3: not valid UTF-16; save the file as UTF-8"));
    }
    check(b"a: 1\nb: caf\xe9", Err("m:2: not valid UTF-8; save the file as UTF-8"));
    check("a: 1\n\0b: 2", Err("m:2: control character U+0000 is not allowed"));
}

#[test]
fn syntax_errors_give_advice_and_no_values() {
    for (input, error) in [
        ("a:\n  b: 1\n  b: 2", "m:3: a.b: duplicate key, first given on line 2"),
        ("{\"a\": 1,\n\"a\": 2}", "m:2: a: duplicate key, first given on line 1"),
        (
            "apiVersion: v1\napiVersion: v1",
            "m:2: apiVersion: duplicate key, first given on line 1; is a `---` missing between objects?",
        ),
        (
            "a: {{ .Values.a }}",
            "m:1: a: `{{ }}` is not YAML; render the template first, or quote it",
        ),
        ("a: .inf", "m:1: a: JSON has no infinity or NaN; put it in quotes"),
        (
            "a:\n\tb: 1",
            "m:2: invalid YAML: tabs disallowed within this context (block indentation); indent with spaces, not tabs",
        ),
        (
            "a:\n    b: [1]\n  c: 2",
            "m:3: invalid YAML: while parsing a block mapping, did not find expected key; check the indentation",
        ),
        (
            "a: echo b: c",
            "m:1: invalid YAML: mapping values are not allowed in this context; check the indentation, and quote a value that contains \": \"",
        ),
        (
            "```yaml\na: 1\n```",
            "m:1: invalid YAML: unexpected character; remove the Markdown fence",
        ),
        (
            "a:\u{a0}1\nb: 2",
            "m:2: invalid YAML: mapping values are not allowed in this context; replace the no-break spaces (U+00A0) on or just above this line",
        ),
        (
            "// note\n{\n\"a\": 1}",
            "m:3: invalid YAML: mapping values are not allowed in this context; a comment starts with #, not //",
        ),
        ("password: @hunter2", "m:1: invalid YAML: unexpected character"),
        ("password: *hunter2", "m:1: invalid YAML: while parsing node, found unknown anchor"),
    ] {
        check(input, Err(error));
    }
}

#[test]
fn limits_hold() {
    let too_deep = Err("m:1: nested deeper than the limit of 100 levels");
    check(format!("a: {}", "[".repeat(200) + &"]".repeat(200)), too_deep.clone());
    check("- ".repeat(100_000), too_deep.clone());
    check("{\"a\":".repeat(100_000), too_deep.clone());
    let (open, close) = ("[".repeat(60), "]".repeat(60));
    check(format!("{{a: &a {open}{close}, b: {open}*a{close}}}"), too_deep);

    let tenfold = |first: &str| {
        let level = |n| format!("k{n}: &k{n} [{}]\n", format!("*k{}, ", n - 1).repeat(10));
        format!("k0: &k0 {first}\n{}", (1..30).map(level).collect::<String>())
    };
    check(tenfold("x"), Err("m:7: more than the limit of 1000000 values, with aliases expanded"));
    check(
        tenfold(&"x".repeat(10_000)),
        Err("m:5: larger than the limit of 32 MiB, with aliases expanded"),
    );
}

#[test]
fn fields_know_their_lines() {
    let yaml = "# one\na:\n  - 1\n\n  - b: 2\n    c:\n      3\n";
    let json = "\n{\"a\": [\n1\n,\n{\"b\": 2,\n\"c\":\n3}]}";
    let a = FieldPath::from(["a"]);
    for text in [yaml, json] {
        let document = &parse("m", text.as_bytes()).unwrap()[0];
        let paths = [a.clone(), a.index(0), a.index(1).key("c"), a.index(1).key("absent")];
        let origins = paths.map(|path| document.locate(&path).to_string());
        assert_eq!(origins, ["m:2", "m:3", "m:6", "m:5"], "in {text}");
    }
}
