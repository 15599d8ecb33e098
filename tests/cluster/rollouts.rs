//! Replacing pods: without a failed request where there is room, and without a deadlock where there is none.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use serde_json::json;
use shardwright_cluster::{Model, TestEnv, eventually};

use crate::{continuation, serving_scene, simulated, with};

/// Ends the load even if the test fails.
struct Stop<'a>(&'a AtomicBool);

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

#[test]
fn with_a_spare_gpu_neither_a_rollout_nor_a_scale_down_fails_a_stream() {
    let (testenv, repo) = serving_scene("streams", 2);
    let model = testenv.apply("tiny", &repo, with(simulated(""), json!({"maxContextTokens": 256})));
    model.becomes("Ready=True", "Serving");
    continuation(&model, "tiny");
    let (first, url, stopped) = (model.pod_names(), model.url("/v1/completions"), AtomicBool::new(false));
    let request = json!({"model": "tiny", "prompt": "go", "max_tokens": 64, "ignore_eos": true, "stream": true});
    let stream = || testenv.cluster.curl(&url, Some(&request));

    thread::scope(|scope| {
        let client = || (0..).map_while(|_| (!stopped.load(Relaxed)).then(stream)).collect::<Vec<_>>();
        let (clients, stop) = ([scope.spawn(client), scope.spawn(client)], Stop(&stopped));
        model.edit(json!({"podLabels": {"edited": "once"}}));
        settles(&testenv, &model, 1);
        assert_ne!(model.pod_names(), first);
        for replicas in [2, 1] {
            model.edit(json!({"replicas": replicas}));
            settles(&testenv, &model, replicas);
        }
        drop(stop);
        let answers: Vec<_> = clients.into_iter().flat_map(|client| client.join().unwrap()).collect();
        assert!(answers.len() >= 2);
        for answer in answers.into_iter().map(Result::unwrap) {
            assert!(
                answer.contains(r#""finish_reason":"length""#) && answer.trim_end().ends_with("[DONE]"),
                "{answer}"
            );
        }
    });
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
