//! Pods that find less room on their simulated GPUs than was planned.

use serde_json::{Value, json};
use shardwright_cluster::{assert_mentions, eventually};

use crate::{continuation, serving_scene, simulated, with};

/// The KV cache takes 4 GiB of the 5.9 that one GPU allows, so that two are needed if there is much less.
fn nearly_full(fault: &str) -> Value {
    with(simulated(fault), json!({"memoryFraction": 0.27, "minConcurrentSequences": 65536}))
}

#[test]
fn a_smaller_gpu_or_a_larger_overhead_leads_to_a_plan_that_serves() {
    let (testenv, repo) = serving_scene("remeasured", 6);
    let smaller = testenv.apply("smaller", &repo, nearly_full("smaller:0:6000"));
    let costlier = testenv.apply("costlier", &repo, nearly_full("overhead:0:1700"));

    for (model, figure) in [(&smaller, "A pod measured 16.2 GiB"), (&costlier, "above the reserve")] {
        model.becomes("Ready=True", "Serving");
        assert_mentions(&model.becomes("Planned=True", "Fits"), figure);
        assert_eq!(model.plan()["shards"], 2);
        continuation(model, &repo);
    }
    assert_mentions(&testenv.kubectl("get events --field-selector reason=Fits"), "Fits on 1 × NVIDIA-A10G");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn what_cannot_fit_after_all_stops_crashing_and_what_others_hold_changes_no_plan() {
    let (testenv, repo) = serving_scene("crowded", 2);
    let hopeless = testenv.apply("hopeless", &repo, with(nearly_full("smaller:0:6000"), json!({"shards": 1})));
    let crowded = testenv.apply("crowded", &repo, nearly_full("occupied:0:20000"));
    crowded.becomes("Planned=True", "Fits");
    let plan = crowded.plan();

    let cause = crowded.becomes("Degraded=True", "GpuMemoryInUse");
    assert!(cause.contains("another process holds 19.5 GiB") && !cause.contains("shortfall="), "{cause}");
    assert_eq!((crowded.plan(), &crowded.status()["measurements"]), (plan, &Value::Null));

    assert_mentions(&hopeless.becomes("Planned=False", "InsufficientGpuMemory"), "A pod measured");
    eventually("its pod is gone", || hopeless.pods().is_empty().then_some(()));
    testenv.kubectl("annotate imodel/hopeless shardwright.dev/replan=mended");
    testenv.kubectl("wait imodel/hopeless --for jsonpath={.status.observedReplan}=mended --timeout 3m");
    let made = || testenv.get("replicasets -l shardwright.dev/model=hopeless")["items"].as_array().unwrap().len();
    eventually("a replan tries again", || (made() == 2).then_some(()));
}
