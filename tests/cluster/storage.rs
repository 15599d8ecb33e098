//! Models on volumes, and the cache claim.

use std::fs;

use serde_json::json;
use shardwright_cluster::{TestEnv, assert_mentions, eventually, repository};

use crate::{continuation, serving_scene, tiny_model};

#[test]
fn a_model_on_a_read_write_once_volume_is_sized_by_a_job_and_served() {
    let testenv = TestEnv::new("volume");
    let root = testenv.cluster.scratch_folder();
    for name in ["tiny", "another one"] {
        fs::rename(tiny_model(&testenv), root.join(name)).unwrap();
    }
    let spec = json!({"device": "cpu", "replicas": 2, "model": {"volume": {"claimName": "models", "path": "tiny"}}});
    let model = testenv.try_apply_spec("tiny", spec).unwrap();
    assert_mentions(&model.becomes("Planned=False", "ModelNotFound"), "PersistentVolumeClaim models");

    testenv.add_claim("models", "ReadWriteOnce", "node-0", &root);
    model.edit(json!({"maxContextTokens": 64}));
    model.becomes("Progressing=False", "Complete");
    continuation(&model, "tiny");
    let (pods, pod) = (model.pod_names(), &model.pods()[0]["spec"]);
    assert_eq!(pod["containers"][0]["resources"]["requests"]["ephemeral-storage"], "256Mi");
    assert_mentions(&pod["affinity"]["podAffinity"].to_string(), "kubernetes.io/hostname");

    model.edit(json!({"model": {"volume": {"path": "absent"}}}));
    assert_mentions(&model.becomes("Planned=False", "ModelNotFound"), "absent/config.json");
    assert_eq!(model.pod_names(), pods);
    let job = testenv.get("jobs --sort-by .metadata.creationTimestamp")["items"].as_array_mut().unwrap().pop().unwrap();
    assert_eq!(job["spec"]["template"]["spec"]["nodeName"], "node-0");

    model.edit(json!({"replicas": 1, "model": {"volume": {"path": "another one/"}}}));
    model.becomes("Ready=True", "Serving");
}

#[test]
fn the_job_takes_no_gpu_and_the_pool_is_one_that_can_mount_the_volume() {
    let testenv = TestEnv::new("local-volume");
    let (root, mut config) = (
        testenv.cluster.scratch_folder(),
        fs::read_to_string(repository().join("planner/tests/configs/llama-3.1-8b.json")).unwrap(),
    );
    // Far more than a termination message holds.
    config.insert_str(1, &format!(r#""notes": "{}","#, "long ".repeat(4000)));
    fs::create_dir(root.join("llama-3.1-8b")).unwrap();
    fs::write(root.join("llama-3.1-8b/config.json"), config).unwrap();
    fs::write(root.join("llama-3.1-8b/model.safetensors"), "").unwrap();
    testenv.add_claim("models", "ReadOnlyMany", "node-0", &root);
    testenv.add_a10g_node("elsewhere", 1);

    testenv.kubectl("apply -f examples/volume.yaml");
    let model = testenv.model("llama-8b");
    assert_mentions(&model.becomes("Planned=False", "NoEligibleNodes"), "cannot mount the claim models");
    let job = testenv.get("jobs")["items"][0]["spec"].take();
    assert!(!job["template"]["spec"]["containers"].to_string().contains("nvidia.com"));
    assert!(job["ttlSecondsAfterFinished"].is_u64());

    testenv.kubectl("delete jobs --all");
    testenv.cluster.advertise_gpus("node-0", 1, "NVIDIA-L40S", 46068);
    assert_mentions(&model.becomes("Planned=True", "Fits"), "NVIDIA-L40S");
    assert_eq!(testenv.kubectl("get jobs -o name"), "");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn replicas_download_once_into_a_cache_claim_and_start_from_it_with_the_hub_down() {
    let (testenv, repo) = serving_scene("cache", 0);
    testenv.add_claim("hub", "ReadWriteMany", "node-0", &testenv.cluster.scratch_folder());
    let fields = json!({"device": "cpu", "replicas": 3, "model": {"huggingFace": {"cache": {"claimName": "hub"}}}});
    let model = testenv.apply("tiny", &repo, fields);
    model.becomes("Progressing=False", "Complete");
    let requests =
        || Vec::from_iter(testenv.cluster.hub.requests().into_iter().filter(|each| each.path.contains(&repo)));
    assert_eq!(requests().iter().filter(|each| each.to_storage && each.method == "GET").count(), 1);

    testenv.cluster.hub.set_outage(&repo, Some(503));
    let (asked, earlier) = (requests().len(), model.pod_names());
    model.edit(json!({"replicas": 1, "maxContextTokens": 64}));
    model.becomes("Ready=True", "Serving");
    eventually("only a new pod is left", || model.pod_names().iter().all(|pod| !earlier.contains(pod)).then_some(()));
    continuation(&model, "tiny");
    assert_eq!(requests().len(), asked);
}
