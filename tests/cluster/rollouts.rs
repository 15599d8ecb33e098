//! Replacing pods: without a failed request where there is room, and without a deadlock where there is none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use serde_json::json;
use shardwright_cluster::{Model, TestEnv, assert_mentions, eventually, in_network};
use ureq::Agent;

use crate::{continuation, serving_scene, simulated};

/// Ends the load even if the test fails.
pub struct Stop<'a>(pub &'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn settles(testenv: &TestEnv, model: &Model, replicas: usize) {
    model.becomes("Progressing=False", "Complete");
    eventually("the old pods have exited", || {
        (testenv.kubectl("get pods -o name").lines().count() == replicas).then_some(())
    });
}

/// Sends requests over a kept-alive connection until `stopped`, and retries none. Returns how many it sent, and how
/// many answers told it to reconnect.
fn keep_alive_client(url: &str, stream: bool, pause: Duration, stopped: &AtomicBool) -> [usize; 2] {
    let agent: Agent =
        Agent::config_builder().proxy(None).timeout_global(Some(Duration::from_secs(170))).build().into();
    let request = json!({"model": "tiny", "prompt": "go", "max_tokens": 16, "ignore_eos": true, "stream": stream});
    let [mut sent, mut closed] = [0, 0];
    while !stopped.load(Relaxed) {
        let mut response = agent.post(url).content_type("application/json").send(request.to_string()).unwrap();
        let answer = response.body_mut().read_to_string().unwrap();
        assert_mentions(&answer, r#""finish_reason":"length""#);
        assert_eq!(answer.trim_end().ends_with("[DONE]"), stream, "{answer}");
        sent += 1;
        closed += usize::from(response.headers().get("connection").is_some_and(|value| value == "close"));
        thread::sleep(pause);
    }
    [sent, closed]
}

fn no_request_fails(testenv: &TestEnv, model: &Model, clients: u32) {
    model.becomes("Ready=True", "Serving");
    continuation(model, "tiny");
    let (first, url, stopped) = (model.pod_names(), model.url("/v1/completions"), Arc::new(AtomicBool::new(false)));

    thread::scope(|scope| {
        let stop = Stop(&stopped);
        // Every other client streams. Some send at once, and the others leave their connection idle for a while.
        let clients = Vec::from_iter((0..clients).map(|index| {
            let (url, stopped, pause) = (url.clone(), stopped.clone(), Duration::from_millis(300) * (index / 2));
            scope.spawn(move || in_network(move || keep_alive_client(&url, index % 2 == 0, pause, &stopped)))
        }));
        model.edit(json!({"podLabels": {"edited": "once"}}));
        settles(testenv, model, 1);
        assert_ne!(model.pod_names(), first);
        // The clients are all connected to this pod, so it is the one to scale away.
        let busy = model.pod_names().remove(0);
        testenv.kubectl(&format!("annotate pod {busy} controller.kubernetes.io/pod-deletion-cost=-1"));
        for replicas in [2, 1] {
            model.edit(json!({"replicas": replicas}));
            settles(testenv, model, replicas);
        }
        assert_ne!(model.pod_names(), [busy]);
        drop(stop);
        let counts = Vec::from_iter(clients.into_iter().map(|client| client.join().unwrap()));
        println!("requests and reconnections of each client: {counts:?}");
        assert!(counts.iter().all(|[_, closed]| *closed >= 2), "a client did not meet both drains: {counts:?}");
    });
}

#[test]
fn with_a_spare_gpu_neither_a_rollout_nor_a_scale_down_fails_a_request_of_keep_alive_clients() {
    let (testenv, repo) = serving_scene("streams", 2);
    no_request_fails(&testenv, &testenv.apply("tiny", &repo, simulated("")), 4);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn nor_under_the_load_that_a_cpu_pod_can_take() {
    let (testenv, repo) = serving_scene("load", 0);
    no_request_fails(&testenv, &testenv.apply("tiny", &repo, json!({"device": "cpu"})), 16);
}

/// One replica on a node with so many GPUs and no kubelet, and the name of its pod.
fn placed<'a>(testenv: &'a TestEnv, gpus: u32, fields: serde_json::Value) -> (Model<'a>, String) {
    testenv.cluster.publish_known_config("rollouts/8b", "llama-3.1-8b");
    testenv.add_a10g_node("gpu", gpus);
    let model = testenv.apply("llama", "rollouts/8b", fields);
    let pod = model.scheduled_on("gpu")["metadata"]["name"].as_str().unwrap().to_owned();
    (model, pod)
}

fn gives_way(model: &Model, pod: &String) {
    eventually("the old pod gives way", || (!model.pod_names().contains(pod)).then_some(()));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_restart_with_no_spare_gpu_stops_the_old_pod_unless_the_spec_says_to_wait() {
    let testenv = TestEnv::new("no-spare");
    let (model, pod) = placed(&testenv, 1, json!({"rollout": {"maxSurge": "25%"}}));
    testenv.kubectl("rollout restart deployment/llama");
    model.becomes("Progressing=True", "WaitingForGpus");
    assert!(model.pod_names().contains(&pod));

    model.edit(json!({"rollout": null}));
    gives_way(&model, &pod);
    testenv.kubectl(&format!("delete pod {pod} --force"));
    assert!(model.scheduled_on("gpu")["metadata"]["annotations"]["kubectl.kubernetes.io/restartedAt"].is_string());
}

#[test]
fn a_quota_that_forbids_a_surge_does_not_hold_up_a_rollout() {
    let testenv = TestEnv::new("quota");
    testenv.kubectl("create quota gpus --hard requests.nvidia.com/gpu=1");
    let (model, pod) = placed(&testenv, 2, json!({}));
    model.edit(json!({"maxContextTokens": 1024}));
    gives_way(&model, &pod);
}

#[test]
#[ignore = "waits out the scheduler's backoff"]
fn nor_does_a_node_with_a_spare_gpu_but_no_spare_memory() {
    let testenv = TestEnv::new("no-memory");
    let (model, pod) = placed(&testenv, 2, json!({"resources": {"requests": {"memory": "500Gi"}}}));
    model.edit(json!({"maxContextTokens": 1024}));
    model.becomes("Progressing=True", "Unschedulable");
    gives_way(&model, &pod);
}
