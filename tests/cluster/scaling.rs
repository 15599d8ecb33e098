//! `spec.scaling`, with no gateway.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use serde_json::json;
use shardwright_cluster::{Client, assert_mentions, eventually};

use crate::gateway::TEXT;
use crate::rollouts::Stop;
use crate::serving_scene;

#[test]
fn replicas_follow_the_requests_between_their_bounds_and_the_spec_is_left_alone() {
    let (testenv, repo) = serving_scene("autoscaling", 0);
    let scaling = json!({"maxReplicas": 2, "targetRequests": 2, "scaleDownSeconds": 5});
    let fields =
        json!({"device": "cpu", "replicas": 7, "scaling": scaling, "resources": {"requests": {"cpu": "100m"}}});
    let model = testenv.apply("tiny", &repo, fields);
    model.becomes("Progressing=False", "Complete");
    assert_mentions(&model.becomes("ScalingActive=True", "FollowsLoad"), "1 to 2 replicas");
    assert_eq!(model.pods().len(), 1);
    eventually("the Service forwards", || model.request("/readyz", None).ok());
    let scalings = || model.deployment()["metadata"]["generation"].as_u64().unwrap();
    let has = |replicas| {
        let status = model.status();
        (status["desiredReplicas"] == replicas && status["readyReplicas"] == replicas).then_some(())
    };

    let (service, stopped) = (Client::new(&testenv.get("service/tiny")["spec"]["clusterIP"]), AtomicBool::new(false));
    let (request, before) = (json!({"prompt": "go", "max_tokens": 900, "ignore_eos": true}), scalings());
    thread::scope(|scope| {
        let _stop = Stop(&stopped);
        for _ in 0..8 {
            scope.spawn(|| {
                while !stopped.load(Relaxed) {
                    service.post(TEXT, &request).assert(200, "");
                }
            });
        }
        eventually("it has scaled up", || has(2));
        thread::sleep(Duration::from_secs(7));
    });
    eventually("it has scaled down", || has(1));
    assert_eq!(scalings(), before + 2, "it flapped");
    assert_eq!(testenv.get("imodel/tiny")["metadata"]["generation"], 1);

    let pods = model.pod_names();
    model.edit(json!({"scaling": null, "replicas": 1}));
    model.becomes("Progressing=False", "Complete");
    assert_eq!((model.status().get("desiredReplicas"), model.pod_names()), (None, pods));
}
