//! Where the real scheduler puts pods: on the clouds' nodes, on shared GPUs, and within quotas.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};
use shardwright_cluster::nodes::{discovery_labels, gpu_node};
use shardwright_cluster::{Model, TestEnv, assert_mentions, built, eventually, manifest};

use crate::with;

const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";

fn scene(namespace: &'static str) -> TestEnv {
    let testenv = TestEnv::new(namespace);
    testenv.cluster.publish_known_config("placement/8b", "llama-3.1-8b");
    testenv.cluster.publish_known_config("placement/70b", "llama-2-70b");
    testenv
}

/// Waits until so many pods are scheduled, and returns their nodes.
#[track_caller]
fn nodes_of(model: &Model, pods: usize) -> BTreeSet<String> {
    eventually("the pods are scheduled", || {
        let placed: Vec<_> =
            model.pods().iter().filter_map(|pod| pod["spec"]["nodeName"].as_str().map(Into::into)).collect();
        (placed.len() == pods).then(|| placed.into_iter().collect())
    })
}

#[test]
fn small_models_are_packed_and_replicas_stay_apart() {
    let testenv = scene("packing");
    ["a", "b", "c", "d"].iter().for_each(|node| testenv.add_a10g_node(node, 8));

    let small =
        |name: &str, replicas| nodes_of(&testenv.apply(name, "placement/8b", json!({"replicas": replicas})), replicas);
    let first = small("first", 1);
    for name in ["second", "third", "fourth", "fifth"] {
        assert_eq!(small(name, 1), first, "{name}");
    }
    let pair = small("pair", 2);
    assert!(pair.len() == 2 && pair.is_superset(&first), "{pair:?} beside {first:?}");
    assert_eq!(small("another-pair", 2), pair);
    assert_eq!(nodes_of(&testenv.apply("large", "placement/70b", json!({"replicas": 2})), 2).len(), 2);
}

#[test]
fn models_on_a_time_sliced_gpu_get_no_more_memory_than_it_has() {
    let testenv = scene("slices");
    let slices = json!({"nvidia.com/gpu.sharing-strategy": "time-slicing", "nvidia.com/gpu.replicas": "4"});
    let add_node =
        |name| testenv.add_node(gpu_node(name, 4, with(discovery_labels("NVIDIA-L40S", 1, 46068), slices.clone())));
    add_node("first");

    let names = ["one", "two", "three"];
    let items = names.map(|name| manifest(name, json!({"model": {"huggingFace": {"repo": "placement/8b"}}})));
    testenv.create(json!({"apiVersion": "v1", "kind": "List", "items": items}));
    let is_placed = |name: &&str| testenv.model(name).pods().iter().any(|pod| pod["spec"]["nodeName"] == "first");
    let (placed, refused) = eventually("two are placed", || {
        Some(names.into_iter().partition::<Vec<_>, _>(is_placed)).filter(|(placed, _)| placed.len() >= 2)
    });
    let refused = testenv.model(refused[0]);
    let says = || refused.becomes("Planned=False", "InsufficientGpuMemory").contains("other models have 39.9 GiB");
    eventually("the third is refused", || says().then_some(()));

    testenv.kubectl(&format!("delete imodel/{0} deployment/{0} --ignore-not-found", placed[0]));
    testenv.kubectl(&format!("delete pods --force --ignore-not-found -l shardwright.dev/model={}", placed[0]));
    refused.scheduled_on("first");

    // The first node has slices left, and the scheduler knows nothing of its memory.
    add_node("second");
    let greedy = testenv.apply("greedy", "placement/8b", json!({"memoryFraction": 0.9, "replicas": 2}));
    assert_mentions(&greedy.becomes("Progressing=True", "WaitingForGpus"), "the memory of the time-sliced");
    assert_eq!(nodes_of(&greedy, 1), ["second".to_owned()].into());
}

#[test]
fn a_model_follows_its_instance_type_as_nodes_grow_and_are_replaced() {
    let testenv = scene("instances");
    testenv.add_node(gpu_node("single", 1, json!({INSTANCE_TYPE: "g6e.xlarge"})));
    let large = testenv.apply("large", "placement/70b", json!({"gpu": {"type": "L40S"}}));
    let small = testenv.apply("small", "placement/8b", json!({}));
    small.scheduled_on("single");
    large.becomes("Ready=False", "WaitingForNode");
    let pending = large.pod_names();
    testenv.add_node(gpu_node("four", 4, json!({INSTANCE_TYPE: "g6e.12xlarge"})));
    large.scheduled_on("four");
    assert_eq!(large.pod_names(), pending);

    testenv.kubectl("delete node single four");
    testenv.add_node(gpu_node("blackwell", 1, json!({INSTANCE_TYPE: "g7e.2xlarge"})));
    small.scheduled_on("blackwell");
    large.edit(json!({"gpu": {"type": "RTX PRO 6000"}}));
    large.becomes("Planned=True", "Fits");
    assert_eq!(large.plan()["shards"], 2);
}

#[test]
fn a_quota_steers_a_model_to_the_pool_whose_gpu_count_it_allows() {
    let testenv = scene("steered");
    testenv.kubectl("create quota gpus --hard requests.nvidia.com/gpu=2");
    testenv.cluster.advertise_gpus("narrow", 8, "NVIDIA-H200", 143771);
    testenv.cluster.advertise_gpus("wide", 8, "NVIDIA-A100-SXM4-40GB", 40960);
    testenv.apply("llama", "placement/70b", json!({})).scheduled_on("narrow");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_small_disk_or_claim_is_refused_until_it_is_enlarged() {
    let testenv = scene("disks");
    let mut node = gpu_node("small-disk", 1, discovery_labels("NVIDIA-A10G", 1, 23028));
    node["status"]["allocatable"]["ephemeral-storage"] = "10Gi".into();
    testenv.add_node(node);
    let model = testenv.apply("llama", "placement/8b", json!({}));
    assert_mentions(&model.becomes("Planned=False", "InsufficientDisk"), "at most 10.0 GiB");

    testenv.add_claim("cache", "ReadWriteMany", "small-disk", &testenv.cluster.scratch_folder());
    model.edit(json!({"model": {"huggingFace": {"cache": {"claimName": "cache"}}}}));
    assert_mentions(&model.becomes("Planned=False", "InsufficientDisk"), "the claim cache holds 1.0 GiB");
    assert_eq!(testenv.workloads(), "");
    let larger = json!({"spec": {"capacity": {"storage": "20Gi"}}});
    testenv.try_kubectl("patch pv disks-cache --patch-file /dev/stdin", &larger).unwrap();
    model.scheduled_on("small-disk");
}

#[test]
fn pods_keep_off_a_processor_that_the_image_lacks_and_explain_agrees() {
    let testenv = scene("processors");
    let on =
        |processor: &str| with(discovery_labels("NVIDIA-H100", 1, 81559), json!({"kubernetes.io/arch": processor}));
    let explain = |fields: Value| {
        let file = testenv.cluster.scratch_folder().join("model.json");
        let spec = with(json!({"model": {"huggingFace": {"repo": "placement/8b"}}}), fields);
        fs::write(&file, manifest("asked", spec).to_string()).unwrap();
        let kubeconfig = testenv.cluster.kubeconfig_of("processors", "default");
        let mut command = testenv.cluster.operator_command(&built("shardwright-operator"), &kubeconfig);
        command.args(["explain", "-f"]).arg(file).output().unwrap().status.code().unwrap()
    };
    testenv.kubectl(
        "create clusterrolebinding processors --clusterrole cluster-admin --serviceaccount processors:default",
    );

    testenv.add_node(gpu_node("arm", 1, on("arm64")));
    let model = testenv.apply("llama", "placement/8b", json!({"replicas": 2}));
    assert_mentions(&model.becomes("Planned=False", "NoEligibleNodes"), "are arm64");
    let on_arm_cpu = json!({"device": "cpu", "nodeSelector": {"kubernetes.io/arch": "arm64"}});
    assert_eq!([explain(json!({})), explain(on_arm_cpu)], [3, 3]);

    testenv.add_node(gpu_node("x86", 1, on("amd64")));
    model.becomes("Progressing=True", "WaitingForGpus");
    assert_eq!((nodes_of(&model, 1), explain(json!({}))), (["x86".to_owned()].into(), 0));
}
