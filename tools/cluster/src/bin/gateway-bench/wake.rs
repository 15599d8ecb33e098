//! The time from a request for a sleeping model to its answer, and where it goes.

use std::time::{Instant, SystemTime};

use chrono::DateTime;
use serde_json::{Value, json};
use shardwright_cluster::{Client, TestEnv, Watch};

use crate::{CHAT, REPO, on_gateway};

const WAKES: usize = 5;
const REQUESTS: usize = 8;
/// Each but the last ends with an event of the pod, or with a line of its log.
const STAGES: [&str; 7] = [
    "the pod is made",
    "it has a node",
    "its process runs",
    "it has its config and tokenizer",
    "it has its weights",
    "it is ready",
    "all have their answers",
];

pub fn measure(testenv: &TestEnv, gateway: &Client) {
    testenv.add_claim("cache", "ReadWriteMany", "node-0", &testenv.cluster.scratch_folder());
    let columns = [json!({"cache": {"claimName": "cache"}}), json!({})].map(|source| {
        let fields = json!({"model": {"huggingFace": source}, "scaling": {"minReplicas": 0, "idleSeconds": 3}});
        let model = testenv.apply("smollm", REPO, on_gateway(fields));
        let wakes = Vec::from_iter((0..WAKES).map(|_| {
            model.becomes("Ready=True", "Sleeping");
            testenv.kubectl("wait pods --all --for delete --timeout 3m");
            wake(testenv, gateway)
        }));
        testenv.kubectl("delete imodel,pods --all");
        wakes
    });
    println!(
        "\n| seconds after the first request, until | from a cache claim | with a download |\n| --- | --- | --- |"
    );
    for (index, stage) in STAGES.iter().enumerate() {
        let [warm, cold] = columns.each_ref().map(|wakes| {
            let mut times = Vec::from_iter(wakes.iter().map(|times| times[index]));
            times.sort_by(f64::total_cmp);
            format!("{:.2} ({:.2} to {:.2})", times[WAKES / 2], times[0], times[WAKES - 1])
        });
        println!("| {stage} | {warm} | {cold} |");
    }
}

fn wake(testenv: &TestEnv, gateway: &Client) -> [f64; 7] {
    let pods = format!("/api/v1/namespaces/{}/pods", testenv.namespace);
    let [made, placed] = [(); 2].map(|()| Watch::start(testenv.cluster, &pods));
    // A watch takes a moment to connect.
    std::thread::sleep(std::time::Duration::from_secs(2));
    let question = json!({"role": "user", "content": "What is the capital of France?"});
    let request = json!({"model": "smollm", "messages": [question], "max_tokens": 16, "temperature": 0});

    let (start, clock) = (Instant::now(), SystemTime::now());
    gateway.post_many(REQUESTS, CHAT, &request).iter().for_each(|answer| answer.assert(200, "Paris"));
    let answered = start.elapsed().as_secs_f64();

    let log = testenv.kubectl("logs -l shardwright.dev/model --tail -1");
    let logged = |words: &str| {
        let mut lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let line = lines.find(|line| line["message"].as_str().is_some_and(|message| message.starts_with(words)));
        let time = DateTime::parse_from_rfc3339(line.expect(&log)["timestamp"].as_str().unwrap()).unwrap();
        SystemTime::from(time).duration_since(clock).unwrap().as_secs_f64()
    };
    let seen = |watch: &Watch, test: fn(&Value) -> bool| (watch.until(1, test) - start).as_secs_f64();
    let (made, placed) = (seen(&made, |_| true), seen(&placed, |pod| pod["spec"]["nodeName"].is_string()));
    [made, placed, logged(""), logged("loading the weights"), logged("warming up"), logged("ready"), answered]
}
