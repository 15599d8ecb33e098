//! Edits to a model, to its nodes and to what it owns.

use serde_json::{Value, json};
use shardwright_cluster::{TestEnv, assert_mentions, eventually};

use crate::rest::catch_up;

#[test]
fn a_model_moves_only_when_its_nodes_are_gone() {
    let testenv = TestEnv::new("moving");
    testenv.cluster.publish_known_config("changes/70b", "llama-2-70b");
    testenv.add_a10g_node("old", 8);
    let model = testenv.apply("llama", "changes/70b", json!({}));
    model.scheduled_on("old");
    model.becomes("Planned=True", "Fits");
    // The witness is rejected until the operator has seen both the cordon and the better node.
    let witness = testenv.apply("witness", "changes/70b", json!({"replicas": 0, "shards": 2}));

    testenv.kubectl("cordon old");
    testenv.cluster.advertise_gpus("new", 2, "NVIDIA-A100-SXM4-80GB", 81920);
    witness.becomes("Planned=True", "Fits");
    assert_eq!(model.deployment()["metadata"]["generation"], 1);
    testenv.kubectl("scale imodel/llama --replicas 2");
    assert_mentions(&model.becomes("Planned=True", "Fits"), "Fits on 8 × NVIDIA-A10G");

    testenv.kubectl("delete node old");
    model.scheduled_on("new");
    assert_eq!(model.plan()["shards"], 2);
}

#[test]
fn a_pod_is_not_stopped_for_one_that_waits_for_a_node_to_come() {
    let testenv = TestEnv::new("awaiting");
    testenv.cluster.publish_known_config("changes/8b", "llama-3.1-8b");
    testenv.add_a10g_node("old", 1);
    let model = testenv.apply("llama", "changes/8b", json!({}));
    let pod = model.scheduled_on("old");

    model.edit(json!({"gpu": {"type": "L40S", "perNode": 1}}));
    model.becomes("Progressing=True", "WaitingForNode");
    assert!(model.pods().contains(&pod));

    testenv.cluster.advertise_gpus("new", 1, "NVIDIA-L40S", 46068);
    model.scheduled_on("new");
}

#[test]
fn kubectl_scale_and_hand_edits_end_in_what_the_spec_says() {
    let testenv = TestEnv::new("scaling");
    testenv.cluster.publish_known_config("changes/8b", "llama-3.1-8b");
    testenv.add_a10g_node("gpu", 4);
    let model = testenv.apply("llama", "changes/8b", json!({"podLabels": {"team": "ml"}}));
    let has_replicas = |count: u32| {
        let scale = || testenv.get("imodel/llama --subresource scale")["status"]["replicas"].as_u64().unwrap_or(0);
        eventually(&format!("there are {count} replicas"), || (scale() == u64::from(count)).then_some(()));
    };
    has_replicas(1);

    testenv.kubectl("scale imodel/llama --replicas 3");
    has_replicas(3);
    testenv.kubectl("scale imodel/llama --replicas 0");
    model.becomes("Progressing=False", "ScaledToZero");

    let specs = || ["deployment", "service", "pdb"].map(|kind| testenv.get(&format!("{kind}/llama"))["spec"].take());
    let (template, as_built) = (|| model.deployment()["spec"]["template"].take(), specs());
    for edit in [
        "set image deployment/llama runtime=localhost/other:1",
        "set env deployment/llama ADDED=1",
        "scale deployment/llama --replicas 1",
        "set serviceaccount deployment/llama other",
        "rollout pause deployment/llama",
        r#"patch service/llama -p {"spec":{"type":"NodePort","selector":{"added":"1"}}}"#,
        r#"patch pdb/llama --type json -p [{"op":"remove","path":"/spec/maxUnavailable"}]"#,
    ] {
        testenv.kubectl(edit);
        eventually(&format!("`{edit}` is undone"), || (specs() == as_built).then_some(()));
    }
    testenv.kubectl("delete service/llama deployment/llama");
    // One at a time: `kubectl wait` fails at once if more than one of its objects is missing.
    for kind in ["service", "deployment"] {
        testenv.kubectl(&format!("wait {kind}/llama --for create --timeout 3m"));
    }

    model.edit(json!({"podLabels": null}));
    model.becomes("Planned=True", "Fits");
    assert!(template()["metadata"]["labels"]["team"].is_null());
}

/// The node has no kubelet. This is what one reports for a runtime without `--plan`.
fn refuse_the_plan_document(testenv: &TestEnv, pod: &Value) {
    let output = "error: unexpected argument '--plan' found\n\n  tip: a similar argument exists: '--plan-version'\n";
    let container = json!({
        "name": "runtime", "image": "old", "imageID": "", "ready": false, "restartCount": 0,
        "state": {"terminated": {"exitCode": 2, "reason": "Error", "message": output}},
    });
    let name = pod["metadata"]["name"].as_str().unwrap();
    let patch = format!("patch pod {name} --subresource status --patch-file /dev/stdin");
    testenv.try_kubectl(&patch, &json!({"status": {"containerStatuses": [container]}})).unwrap();
}

#[test]
fn a_runtime_that_refuses_the_plan_document_gets_flags() {
    let testenv = TestEnv::new("older-runtime");
    testenv.cluster.publish_known_config("changes/8b", "llama-3.1-8b");
    testenv.add_a10g_node("gpu", 1);
    let model = testenv.apply("llama", "changes/8b", json!({}));
    let pod = model.scheduled_on("gpu");
    let arguments = || model.deployment()["spec"]["template"]["spec"]["containers"][0]["args"].to_string();
    assert_mentions(&arguments(), r#""--plan","#);

    refuse_the_plan_document(&testenv, &pod);
    testenv.kubectl("wait imodel/llama --for jsonpath={.status.plan.version}=1 --timeout 3m");
    assert_mentions(&model.becomes("Planned=True", "Fits"), "plan version 1");

    model.edit(json!({"maxContextTokens": 512}));
    model.becomes("Planned=True", "Fits");
    assert_mentions(&arguments(), r#""--plan-version","1""#);
    assert_mentions(&arguments(), r#""--max-context","512""#);
}

#[test]
fn a_model_that_fits_only_by_rules_that_its_runtime_lacks_is_rejected_and_stopped() {
    let testenv = TestEnv::new("older-rules");
    testenv.cluster.publish_known_config("changes/gemma", "gemma-3-4b");
    // With no kubelet, a stopped pod keeps its GPU, so the next one needs another.
    testenv.add_a10g_node("gpu", 2);
    let model = testenv.apply("gemma", "changes/gemma", json!({"shards": 1, "maxContextTokens": 131_072}));
    refuse_the_plan_document(&testenv, &model.scheduled_on("gpu"));
    assert_mentions(&model.becomes("Planned=False", "InsufficientGpuMemory"), "plan version 1");
    eventually("the pod is stopped", || model.pods().is_empty().then_some(()));

    // The refusal outlives its pod.
    catch_up(&testenv);
    assert_eq!(model.deployment()["spec"]["replicas"], 0);
    model.edit(json!({"maxContextTokens": 8192}));
    assert_mentions(&model.becomes("Planned=True", "Fits"), "plan version 1");
    model.scheduled_on("gpu");
}

#[test]
fn hand_edits_are_undone_while_an_edit_is_rejected_and_only_its_replicas_get_through() {
    let testenv = TestEnv::new("rejected");
    testenv.cluster.publish_known_config("changes/8b", "llama-3.1-8b");
    testenv.add_a10g_node("gpu", 2);
    let model = testenv.apply("llama", "changes/8b", json!({}));
    model.scheduled_on("gpu");
    let mut as_built = model.deployment()["spec"].take();
    as_built["replicas"] = 2.into();

    model.edit(json!({"shards": 4, "replicas": 2, "podLabels": {"team": "ml"}, "rollout": {"maxSurge": 3}}));
    model.becomes("Planned=False", "InsufficientGpuMemory");
    testenv.kubectl("set image deployment/llama runtime=localhost/other:1");
    testenv.kubectl("delete service/llama");
    testenv.kubectl("wait service/llama --for create --timeout 3m");
    eventually("the image is restored", || (model.deployment()["spec"] == as_built).then_some(()));
}

#[test]
fn an_object_of_the_same_name_is_reported_and_not_taken_over() {
    let testenv = TestEnv::new("conflict");
    testenv.cluster.publish_known_config("changes/8b", "llama-3.1-8b");
    testenv.kubectl("create service clusterip llama --tcp 80");
    let theirs = testenv.get("service/llama");

    let model = testenv.apply("llama", "changes/8b", json!({"device": "cpu", "replicas": 0}));
    assert_mentions(&model.becomes("Degraded=True", "NameConflict"), "Service");
    assert_eq!(testenv.get("service/llama"), theirs);
    assert_eq!(testenv.kubectl("get deployments -o name"), "");

    testenv.kubectl("delete service/llama");
    model.becomes("Degraded=False", "NoFailures");
    assert_eq!(testenv.get("service/llama")["metadata"]["ownerReferences"][0]["kind"], "InferenceModel");
}

#[test]
fn pods_that_are_not_admitted_are_reported() {
    let testenv = TestEnv::new("admission");
    testenv.cluster.publish_known_config("changes/8b", "llama-3.1-8b");

    testenv.kubectl("create quota none --hard pods=0");
    let model = testenv.apply("llama", "changes/8b", json!({"gpu": {"type": "L4"}}));
    assert_mentions(&model.becomes("Degraded=True", "AdmissionDenied"), "quota: none");
}

#[test]
fn replicas_spread_over_nodes_under_a_disruption_budget() {
    let testenv = TestEnv::new("spread");
    testenv.cluster.publish_known_config("changes/8b", "llama-3.1-8b");
    ["one", "two"].iter().for_each(|node| testenv.add_a10g_node(node, 4));
    let model = testenv.apply("llama", "changes/8b", json!({"replicas": 2}));
    let pods = ["one", "two"].map(|node| model.scheduled_on(node)["metadata"]["name"].as_str().unwrap().to_owned());

    let running = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    for pod in &pods {
        testenv
            .try_kubectl(&format!("patch pod {pod} --subresource status --patch-file /dev/stdin"), &running)
            .unwrap();
    }
    testenv.kubectl("wait pdb/llama --for create --timeout 3m");
    testenv.kubectl("wait pdb/llama --for jsonpath={.status.disruptionsAllowed}=1 --timeout 3m");
    let evict = |pod: &String| {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        testenv.try_kubectl(&format!("create --raw /api/v1/namespaces/spread/pods/{pod}/eviction -f -"), &eviction)
    };
    evict(&pods[0]).unwrap();
    assert_mentions(&evict(&pods[1]).unwrap_err(), "disruption budget");
}
