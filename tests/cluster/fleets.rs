//! Mixed nodes, GPUs that others hold, DRA, and `explain`.

use std::fs;

use serde_json::{Value, json};
use shardwright_cluster::nodes::{discovery_labels, gpu_node, karpenter_labels};
use shardwright_cluster::{TestEnv, assert_mentions, built, eventually, is_write, manifest};

use crate::with;

#[test]
fn a_model_waits_for_gpus_that_others_hold_and_takes_the_first_that_come_free() {
    let testenv = TestEnv::new("held");
    testenv.cluster.publish_known_config("fleets/8b", "llama-3.1-8b");
    testenv.add_a10g_node("small", 1);
    testenv.cluster.advertise_gpus("large", 1, "NVIDIA-L40S", 46068);
    ["small", "large"].iter().for_each(|node| testenv.occupy(node, node, 1));

    let model = testenv.apply("llama", "fleets/8b", json!({}));
    assert_mentions(&model.becomes("Ready=False", "WaitingForGpus"), "other pods hold them");
    model.becomes("Planned=True", "Fits");

    testenv.kubectl("delete pod large --force");
    let pod = model.scheduled_on("large");
    // The pod of the first plan would take the smaller GPU, and no kubelet would end it there.
    eventually("the first pod is gone", || (model.pods().len() == 1).then_some(()));
    testenv.kubectl("delete pod small --force");
    // The witness has the smaller GPU only once the operator has seen it come free.
    testenv.apply("witness", "fleets/8b", json!({})).scheduled_on("small");
    assert_eq!((model.pods(), &model.plan()["gpuProduct"]), (vec![pod], &json!("NVIDIA-L40S")));
}

#[test]
fn gpus_in_resource_slices_are_asked_for_by_claim() {
    let testenv = TestEnv::new("dra");
    testenv.cluster.publish_known_config("fleets/70b", "llama-2-70b");
    let api = "resource.k8s.io/v1";
    let of_driver = json!({"selectors": [{"cel": {"expression": "device.driver == 'gpu.nvidia.com'"}}]});
    testenv.create(
        json!({"apiVersion": api, "kind": "DeviceClass", "metadata": {"name": "gpu.nvidia.com"}, "spec": of_driver}),
    );
    let device = |name: &str, product: &str, memory: &str| {
        let attributes = json!({
            "type": {"string": "gpu"}, "productName": {"string": product}, "cudaComputeCapability": {"version": "8.0.0"},
        });
        json!({"name": name, "attributes": attributes, "capacity": {"memory": {"value": memory}}})
    };
    let large = |name| device(name, "NVIDIA A100-SXM4-80GB", "80Gi");
    let devices = [device("gpu-0", "NVIDIA A10", "23028Mi"), large("gpu-1"), large("gpu-2")];
    let pool = json!({"name": "mixed", "generation": 1, "resourceSliceCount": 1});
    let slice = json!({"driver": "gpu.nvidia.com", "nodeName": "mixed", "pool": pool, "devices": devices});
    testenv.add_node(gpu_node("mixed", 0, json!({})));
    testenv.create(json!({"apiVersion": api, "kind": "ResourceSlice", "metadata": {"name": "mixed"}, "spec": slice}));

    let pod = testenv.apply("llama", "fleets/70b", json!({})).scheduled_on("mixed");
    let resources = &pod["spec"]["containers"][0]["resources"];
    assert_eq!((&resources["claims"], &resources["limits"]), (&json!([{"name": "gpus"}]), &Value::Null));
    let given =
        testenv.kubectl("get resourceclaims -o jsonpath={.items[*].status.allocation.devices.results[*].device}");
    assert_eq!(given, "gpu-1 gpu-2");

    let second = testenv.apply("second", "fleets/70b", json!({}));
    assert_mentions(&second.becomes("Ready=False", "WaitingForGpus"), "may not make an autoscaler add a node");
}

#[test]
fn explain_gives_the_verdict_for_each_pool_and_only_reads() {
    let testenv = TestEnv::new("explain");
    testenv.cluster.publish_known_config("meta-llama/Llama-2-70b-chat-hf", "llama-2-70b");
    let turns = json!({"nvidia.com/gpu.sharing-strategy": "time-slicing", "nvidia.com/gpu.replicas": "8"});
    for (name, gpus, labels) in [
        ("free", 8, karpenter_labels("a10g", 8, 24576)),
        ("held", 2, json!({"cloud.google.com/gke-accelerator": "nvidia-h100-80gb"})),
        ("turns", 8, with(discovery_labels("NVIDIA-L40S", 1, 46068), turns)),
        ("slices", 7, discovery_labels("NVIDIA-A100-SXM4-80GB-MIG-3g.40gb", 7, 40192)),
        ("old", 8, discovery_labels("Tesla-V100-SXM2-32GB", 8, 32768)),
        ("cordoned", 8, discovery_labels("NVIDIA-H200", 8, 143771)),
    ] {
        testenv.add_node(gpu_node(name, gpus, labels));
    }
    testenv.kubectl("cordon cordoned");
    testenv.occupy("job", "held", 1);
    testenv.kubectl("create serviceaccount asker");
    testenv.kubectl("create clusterrolebinding asker --clusterrole cluster-admin --serviceaccount explain:asker");
    let kubeconfig = testenv.cluster.kubeconfig_of("explain", "asker");
    let explain = |file: &str| {
        let mut command = testenv.cluster.operator_command(&built("shardwright-operator"), &kubeconfig);
        let output = command.args(["explain", "-n", "explain", "-f", file]).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };

    let (code, report) = explain("examples/inferencemodel.yaml");
    println!("{report}");
    assert_eq!(code, 0);
    for (pool, verdict) in [
        ("explain/llama would run on", "8 × NVIDIA-A10G"),
        ("* NVIDIA-A10G", "free GPUs hold: 1"),
        ("- NVIDIA-H100", "would wait for free GPUs"),
        ("- NVIDIA-L40S", "up to 1): can never fit"),
        ("- NVIDIA-A100-SXM4-80GB-MIG-3g.40gb", "up to 1): can never fit"),
        ("  Tesla-V100-SXM2-32GB", "is sm_70"),
        ("- Left out", "are cordoned"),
    ] {
        assert_mentions(report.lines().find(|line| line.starts_with(pool)).expect(pool), verdict);
    }
    let file = testenv.cluster.scratch_folder().join("model.json");
    let explain_spec = |fields| {
        let source = json!({"model": {"huggingFace": {"repo": "meta-llama/Llama-2-70b-chat-hf"}}});
        fs::write(&file, manifest("llama", with(source, fields)).to_string()).unwrap();
        explain(file.to_str().unwrap())
    };
    assert_eq!(explain_spec(json!({"shards": 1})).0, 3);
    let (code, error) = explain_spec(json!({"shard": 1}));
    assert_eq!((code, error.contains("spec.shard is not a field")), (2, true), "{error}");
    let requests = testenv.cluster.requests_by("explain", "asker");
    assert!(!requests.is_empty() && !requests.iter().any(|(_, request)| is_write(request)), "{requests:?}");

    testenv.kubectl("apply -f examples/inferencemodel.yaml");
    eventually("the operator agrees", || {
        testenv.model("llama").pods().pop().filter(|pod| pod["spec"]["nodeName"] == "free")
    });
}
