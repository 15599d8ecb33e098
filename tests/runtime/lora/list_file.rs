//! `--lora-modules-file`: adapters come and go while the server runs.

use std::fs;

use serde_json::{Value, json};
use shardwright_hub_standin::StandIn;
use shardwright_tests::adapters::adapter;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::lora::{Folders, TOLERANCE, cases};
use shardwright_tests::server::{Launch, Server, eventually, serve};

use crate::{TEXT, assert_mentions, with};

const PLAN: &str = r#"{"version":2,"shards":1,"maxContextTokens":256,"minConcurrentSequences":1,"maxBatchTokens":64,"maxBatchSequences":8,"maxLoras":1,"maxLoraRank":16}"#;

fn launch(folders: &Folders) -> Launch {
    let flags = format!("--served-model-name=base --dtype float16 --plan {PLAN} --lora-modules-file");
    serve(folders.base(), &format!("{flags} {}", folders.path("list").display()))
}

/// At once, as the kubelet does.
fn write(folders: &Folders, text: &str) {
    fs::write(folders.path("next"), text).unwrap();
    fs::rename(folders.path("next"), folders.path("list")).unwrap();
}

fn list(folders: &Folders, entries: &[&Value]) {
    write(folders, &json!({"adapters": entries}).to_string());
}

/// The report of the last adapter, once that has this id and state.
fn await_report(server: &Server, id: &str, state: &str) -> Value {
    let last = || server.get("/adapters").1.as_array_mut().unwrap().pop();
    eventually(state, || last().filter(|report| report["id"] == id && report["state"] == state))
}

/// Checks that the model `name` is this adapter, and returns how many tokens came from the prefix cache.
#[track_caller]
fn assert_is(server: &Server, name: &str, adapter: &str) -> u64 {
    let case = cases(adapter).pop().unwrap();
    let reply = server.reply(TEXT, case.request(name));
    assert!(case.error_of(&reply["choices"][0]) <= TOLERANCE, "{name} is not {adapter}");
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[test]
fn an_adapter_is_added_replaced_and_removed() {
    let folders = Folders::new(&["all"]);
    let (server, folder) = (launch(&folders).ready(), folders.path("all"));
    assert_eq!(server.get("/adapters"), (200, json!([])));
    let entry = |id: &str| json!({"name": "sql", "model": folder, "id": id});
    list(&folders, &[&entry("1")]);
    await_report(&server, "1", "Ready");
    server.reply(TEXT, cases("v").pop().unwrap().request("sql"));

    // The same files get other contents, which are refused. The old version is read again when it gets its slot back.
    adapter("v").with("use_dora", true).write(&folder);
    adapter("o").write(folders.path("o"));
    let other = json!({"name": "other", "model": folders.path("o"), "id": "o"});
    list(&folders, &[&entry("2"), &other]);
    await_report(&server, "o", "Ready");
    list(&folders, &[&other, &entry("2")]);
    assert_mentions(await_report(&server, "2", "Refused")["message"].as_str().unwrap(), &["use_dora"]);
    assert_is(&server, "other", "o");
    assert_is(&server, "sql", "all");

    adapter("v").write(&folder);
    list(&folders, &[&entry("3")]);
    await_report(&server, "3", "Ready");
    assert_eq!([(); 2].map(|()| assert_is(&server, "sql", "v")), [0, 32]);

    write(&folders, r#"{"adapters": "hunter2"}"#);
    eventually("an error", || server.log().contains("the adapters stay as they are").then_some(()));
    assert!(assert_is(&server, "sql", "v") > 0 && !server.log().contains("hunter2"));

    // With one row of logits to a step, these wait in the queue until well after the removal.
    let long = json!({"model": "sql", "prompt": "a", "max_tokens": 250, "n": 64, "ignore_eos": true, "return_token_ids": true});
    let mut chunks = server.stream(TEXT, long).peekable();
    chunks.peek();
    fs::remove_file(folders.path("list")).unwrap();
    eventually("the removal", || (server.post(TEXT, json!({"model": "sql", "prompt": ""})).0 == 404).then_some(()));
    assert_eq!(chunks.filter(|chunk| chunk["choices"][0]["finish_reason"] == "length").count(), 64);
}

#[test]
fn an_adapter_on_the_hub_is_fetched_with_its_own_variables_and_tried_again() {
    let (folders, hub) = (Folders::new(&["all", "v"]), StandIn::start().unwrap());
    let commit = hub.publish("team/sql", folders.path("all")).unwrap();
    hub.gate("team/sql", "hunter2");
    hub.set_outage("team/sql", Some(503));
    let variables = |token: &str| json!({"variables": {"HF_ENDPOINT": hub.endpoint(), "HF_TOKEN": token}});
    let entry = with(json!({"name": "sql", "model": "team/sql", "id": "1"}), variables("hunter2"));
    list(&folders, &[&entry]);
    // The process's own hub has nothing.
    let own_hub = StandIn::start().unwrap();
    let server = launch(&folders).env("HF_ENDPOINT", own_hub.endpoint()).env("HF_TOKEN", "another").ready();
    assert_eq!(server.get("/adapters").1[0]["state"], "Unavailable");
    let mut response = server.send(TEXT, json!({"model": "sql", "prompt": "a"}));
    assert!(response.status() == 503 && response.headers().contains_key("retry-after"));
    assert_mentions(&response.body_mut().read_to_string().unwrap(), &["`sql` is unavailable", "503"]);

    hub.set_outage("team/sql", None);
    assert_eq!(await_report(&server, "1", "Ready")["commit"], commit);
    assert_eq!(assert_is(&server, "sql", "all"), 0);

    // Neither new credentials nor a pin of its own commit disturbs it, although the branch has moved.
    hub.publish("team/sql", folders.path("v")).unwrap();
    let pinned = with(with(entry, variables("")), json!({"revision": commit}));
    TinyModel::default().with("num_key_value_heads", 4).write(folders.path("wider"));
    hub.publish("team/another-base", folders.path("wider")).unwrap();
    adapter("q").with("base_model_name_or_path", "team/another-base").write(folders.path("q"));
    hub.publish("team/q", folders.path("q")).unwrap();
    list(&folders, &[&pinned, &with(json!({"name": "q", "model": "team/q", "id": "q"}), variables(""))]);
    assert_mentions(
        await_report(&server, "q", "Refused")["message"].as_str().unwrap(),
        &["team/another-base", "4 KV heads"],
    );
    assert_eq!(assert_is(&server, "sql", "all"), 32);
    assert!(own_hub.requests().is_empty() && !server.log().contains("hunter2"));
}

#[test]
fn the_reports_need_no_key_and_the_base_keeps_its_name() {
    let folders = Folders::new(&["v"]);
    let [clash, own] = ["base", "v"].map(|name| json!({"name": name, "model": folders.path("v")}));
    list(&folders, &[&clash, &own]);
    let server = launch(&folders).with_key("key").ready();
    let (status, reports) = server.get("/adapters");
    assert_eq!(
        (status, json!([reports[0]["state"], reports[1]])),
        (200, json!(["Refused", {"name": "v", "state": "Ready"}]))
    );
    assert_eq!(server.get("/v1/models").0, 401);
}

#[test]
fn a_file_that_is_still_being_copied_is_tried_again_and_one_that_cannot_fit_is_not_downloaded() {
    let (folders, hub) = (Folders::new(&["v", "q", "down"]), StandIn::start().unwrap());
    let weights = |name| folders.path(name).join("adapter_model.safetensors");
    fs::write(weights("q"), vec![0; 32 << 20]).unwrap();
    let on_hub = |name: &'static str| {
        hub.publish(&format!("team/{name}"), folders.path(name)).unwrap();
        json!({"name": name, "model": format!("team/{name}"), "variables": {"HF_ENDPOINT": hub.endpoint()}})
    };
    let whole = fs::read(weights("v")).unwrap();
    fs::write(weights("v"), &whole[..whole.len() / 2]).unwrap();
    list(&folders, &[&on_hub("q"), &on_hub("down"), &json!({"name": "v", "model": folders.path("v"), "id": "1"})]);

    let server = launch(&folders).ready();
    assert_mentions(await_report(&server, "1", "Unavailable")["message"].as_str().unwrap(), &["truncated"]);
    fs::write(weights("v"), whole).unwrap();
    await_report(&server, "1", "Ready");
    let reports = server.get("/adapters").1;
    assert_mentions(reports[0]["message"].as_str().unwrap(), &["more than any adapter that fits"]);
    assert_mentions(reports[1]["message"].as_str().unwrap(), &["its rank is 64"]);
    assert!(!hub.requests().iter().any(|each| each.path.contains("team/down") && each.path.ends_with(".safetensors")));
}
