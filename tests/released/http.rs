//! The runtime's routes, parameters, replies, logs and metrics, on the CPU.

use serde_json::{Value, json};
use shardwright_hub_standin::{Fault, StandIn};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::{Server, eventually, serve};

use crate::fixtures::{Facts, WEIGHTS, read};

/// Posts a request of `inputs/requests.jsonl`. The events of a stream count as one list.
fn add_reply(facts: &mut Facts, server: &Server, case: &Value) {
    let (name, route) = (case["name"].as_str().unwrap(), case["route"].as_str().unwrap());
    let mut response = server.send(route, &case["body"]);
    let content_type = response.headers()["content-type"].to_str().unwrap().to_owned();
    let subject = format!("POST {route} ({name}) ");
    facts.add(format!("{subject}answers {} as {content_type}", response.status().as_u16()));
    facts.add(format!("POST {route} sets x-request-id: {}", response.headers().contains_key("x-request-id")));

    let text = response.body_mut().read_to_string().unwrap();
    let parse = |json: &str| serde_json::from_str::<Value>(json).unwrap_or_else(|error| panic!("{subject}: {error}"));
    if content_type == "text/event-stream" {
        let events = text.lines().filter_map(|line| Some(line.strip_prefix("data:")?.trim()));
        let (ends, chunks): (Vec<_>, Vec<_>) = events.partition(|event| *event == "[DONE]");
        facts.add(format!("{subject}ends with [DONE]: {}", !ends.is_empty()));
        facts.add_json(&subject, &chunks.into_iter().map(parse).collect());
    } else {
        facts.add_json(&subject, &parse(&text));
    }
}

fn add_get(facts: &mut Facts, server: &Server, route: &str, when: &str) {
    let (status, body) = server.get(route);
    facts.add(format!("GET {route}{when} answers {status}"));
    facts.add_json(&format!("GET {route}{when} "), &body);
}

#[test]
fn released_routes_keep_their_parameters_replies_logs_and_metrics() {
    let mut facts = Facts::default();
    let model = TinyModel::default().with("max_position_embeddings", 1024).in_folder();
    let server = serve(model.path(), "--device cpu --shards 2 --served-model-name tiny").ready();
    for line in read("inputs/requests.jsonl").lines() {
        add_reply(&mut facts, &server, &serde_json::from_str(line).unwrap());
    }
    for route in ["/v1/models", "/v1/models/tiny", "/v1/models/absent", "/info", "/readyz", "/health", "/livez"] {
        add_get(&mut facts, &server, route, "");
    }
    for (route, methods) in server.get("/openapi.json").1["paths"].as_object().unwrap() {
        methods.as_object().unwrap().keys().for_each(|method| facts.add(format!("openapi.json has {method} {route}")));
    }
    for line in server.log().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
        if line["message"] == "answered" || line["message"] == "generated" {
            facts.add_json(&format!("log line {} ", line["message"]), &line);
        }
    }
    facts.add_metrics(&server.metrics());
    facts.assert_keeps("http.txt");
}

#[test]
fn released_probes_need_no_key_and_report_a_download() {
    let (mut facts, hub, model) = (Facts::default(), StandIn::start().unwrap(), TinyModel::default().in_folder());
    hub.publish("test/tiny", model.path()).unwrap();
    hub.inject(WEIGHTS, Fault::StallAfter(1000));
    let server = serve("test/tiny", "--device cpu").env("HF_ENDPOINT", hub.endpoint()).with_key("secret").start();
    eventually("the stalled download", || {
        let progress = server.get("/readyz").1["progress"].take();
        (progress["item"].as_str()?.contains(WEIGHTS) && progress["totalBytes"].is_u64()).then_some(())
    });
    for route in ["/readyz", "/health", "/livez", "/info", "/v1/models"] {
        add_get(&mut facts, &server, route, " (downloading, no key)");
    }
    let mut response =
        server.send_with(&[("authorization", "Bearer secret")], "/v1/completions", json!({"prompt": "a"}));
    facts.add(format!("POST /v1/completions (downloading) answers {}", response.status().as_u16()));
    let reply = serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap();
    facts.add_json("POST /v1/completions (downloading) ", &reply);
    facts.add(format!("metric shardwright_ready (downloading, no key) is {}", server.metric("ready")));
    facts.assert_keeps("probes.txt");
}
