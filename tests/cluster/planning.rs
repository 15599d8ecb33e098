//! Verdicts against nodes, with the real scheduler placing the pods.

use serde_json::json;
use shardwright_cluster::{Model, TestEnv, assert_mentions, eventually, nodes};

#[test]
fn llama_70b_is_rejected_on_four_a10gs_and_gets_eight_shards_when_eight_join() {
    let testenv = TestEnv::new("example");
    let commit = testenv.cluster.publish_known_config("meta-llama/Llama-2-70b-chat-hf", "llama-2-70b");
    testenv.add_a10g_node("four", 4);

    testenv.kubectl("apply -f examples/inferencemodel.yaml");
    let llama = testenv.model("llama");
    let rejection = llama.becomes("Planned=False", "InsufficientGpuMemory");
    assert_mentions(&rejection, "on each of 4 GPUs (weights 32.1");
    assert_mentions(&rejection, "It would fit on 8 × NVIDIA-A10G");
    assert_eq!(llama.event("InsufficientGpuMemory"), rejection);
    assert_mentions(&testenv.kubectl("get imodel"), "InsufficientGpuMemory");
    assert_eq!(testenv.workloads(), "");

    testenv.add_a10g_node("eight", 8);
    testenv.kubectl("wait imodel/llama --for condition=Planned --timeout 3m");
    let status = llama.status();
    assert_eq!(status["endpoint"], "http://llama.example.svc:8000");
    assert_eq!(status["plan"]["shards"], 8);
    assert_eq!(status["plan"]["gpuProduct"], "NVIDIA-A10G");
    assert_eq!(status["plan"]["commit"], commit);
    assert_mentions(&llama.event("Fits"), "8 × NVIDIA-A10G");
    let pod = llama.scheduled_on("eight");
    assert_eq!(pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"], "8");
}

#[test]
fn llama_70b_runs_on_four_a10gs_once_the_user_takes_the_advice_to_quantise() {
    let testenv = TestEnv::new("quantized");
    testenv.cluster.publish_known_config("quantized/70b", "llama-2-70b");
    testenv.add_a10g_node("four-for-int4", 4);

    let model = testenv.apply("llama", "quantized/70b", json!({}));
    assert_mentions(&model.becomes("Planned=False", "InsufficientGpuMemory"), "with quantization int4 (4 shards, KV");
    let model = testenv.apply("llama", "quantized/70b", json!({"quantization": "int4", "kvCacheDtype": "fp8"}));
    assert_mentions(&model.becomes("Planned=True", "Fits"), "quantised to int4");
    let container = model.scheduled_on("four-for-int4")["spec"]["containers"][0].take();
    assert_eq!(container["resources"]["limits"]["nvidia.com/gpu"], "4");
    assert_mentions(&container["args"].to_string(), r#"\"quantization\":\"int4\",\"kvCacheDtype\":\"fp8\""#);
}

#[test]
fn a_pod_waits_for_its_own_kind_of_gpu_and_takes_no_other() {
    let testenv = TestEnv::new("pinning");
    testenv.cluster.publish_known_config("planning/70b", "llama-2-70b");
    testenv.add_a10g_node("small-gpus", 4);
    testenv.cluster.advertise_gpus("large-gpus", 2, "NVIDIA-A100-SXM4-80GB", 81920);

    let model = testenv.apply("llama", "planning/70b", json!({"replicas": 2}));
    model.scheduled_on("large-gpus");
    assert_mentions(&model.becomes("Progressing=True", "WaitingForGpus"), "2 × NVIDIA-A100-SXM4-80GB");
    assert!(model.pods().iter().all(|pod| pod["spec"]["nodeName"] != "small-gpus"));
}

#[test]
fn cordons_taints_and_selectors_are_honoured() {
    let testenv = TestEnv::new("placement");
    testenv.cluster.publish_known_config("planning/8b", "llama-3.1-8b");
    testenv.add_a10g_node("reserved", 1);
    testenv.kubectl("taint node reserved team=ml:NoSchedule");
    testenv.kubectl("cordon reserved");
    let says = |model: &Model, words: &str| {
        let rejection = || model.becomes("Planned=False", "NoEligibleNodes").contains(words).then_some(());
        eventually(&format!("the rejection says {words:?}"), rejection);
    };

    let model = testenv.apply("llama", "planning/8b", json!({"nodeSelector": {"zone": "a"}}));
    says(&model, "do not match nodeSelector");
    testenv.kubectl("label node reserved zone=a");
    says(&model, "are cordoned");
    testenv.kubectl("uncordon reserved");
    says(&model, "have the taint team");
    model.edit(json!({"tolerations": [{"key": "team", "value": "ml"}]}));
    model.scheduled_on("reserved");
}

#[test]
fn a_described_node_gets_a_pending_pod_before_it_exists() {
    let testenv = TestEnv::new("to-come");
    testenv.cluster.publish_known_config("planning/70b", "llama-2-70b");

    let model = testenv.apply("llama", "planning/70b", json!({"gpu": {"type": "H100", "perNode": 8}}));
    model.becomes("Ready=False", "WaitingForNode");
    assert_eq!(model.plan()["shards"], 2);
    let pending = &model.pods()[0];
    assert!(!pending["spec"]["affinity"].to_string().contains("nvidia.com"));

    // As Karpenter brings it: the device plugin starts later, and feature discovery later still.
    testenv.add_node(nodes::gpu_node("hopper", 0, nodes::karpenter_labels("h100", 8, 81920)));
    let offer = json!({"status": {"capacity": {"nvidia.com/gpu": "8"}, "allocatable": {"nvidia.com/gpu": "8"}}});
    testenv.try_kubectl("patch node hopper --subresource status --patch-file /dev/stdin", &offer).unwrap();
    model.scheduled_on("hopper");
    testenv.cluster.advertise_gpus("hopper", 8, "NVIDIA-H100-80GB-HBM3", 81559);
    testenv.kubectl("scale imodel/llama --replicas 2");
    eventually("the second replica is placed", || (model.status()["replicas"] == 2).then_some(()));
    model.becomes("Progressing=True", "Starting");
    assert!(model.pod_names().iter().any(|name| pending["metadata"]["name"] == **name));
}
