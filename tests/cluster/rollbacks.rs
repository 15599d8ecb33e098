//! Edits that cannot work: refused while the old pods serve, or rolled back.

use std::fs;

use serde_json::{Value, json};
use shardwright_cluster::{
    Model, OPERATOR_NAMESPACE, RUNTIME_IMAGE, TestEnv, assert_mentions, built, eventually, is_write, manifest,
};

use crate::rest::catch_up;
use crate::{continuation, serving_scene, simulated};

fn template(model: &Model) -> Value {
    model.deployment()["spec"]["template"].take()
}

pub fn patch_status(testenv: &TestEnv, object: &str, status: Value) {
    let patch = format!("patch {object} --subresource status --type merge --patch-file /dev/stdin");
    testenv.try_kubectl(&patch, &json!({"status": status})).unwrap();
}

/// The node has no kubelet, so this does its part: it ends the pods that are being deleted, and readies the others.
pub fn becomes_complete(testenv: &TestEnv, model: &Model) {
    model.becomes("Planned=True", "Fits");
    eventually("the rollout is complete", || {
        for pod in testenv.get("pods")["items"].as_array().unwrap() {
            let name = pod["metadata"]["name"].as_str().unwrap();
            let ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
            let command = match (pod["metadata"]["deletionTimestamp"].is_string(), pod["spec"]["nodeName"].is_string())
            {
                (true, _) => format!("delete pod {name} --force"),
                (false, true) => format!("patch pod {name} --subresource status --patch-file /dev/stdin"),
                (false, false) => continue,
            };
            _ = testenv.try_kubectl(&command, &ready);
        }
        model.status()["conditions"].as_array()?.iter().any(|each| each["reason"] == "Complete").then_some(())
    });
}

/// A model whose one pod is Ready, on a node with so many GPUs and no kubelet.
fn ready_model(testenv: &TestEnv, gpus: u32) -> Model<'_> {
    testenv.cluster.publish_known_config("rollbacks/8b", "llama-3.1-8b");
    testenv.add_a10g_node("gpu", gpus);
    let model = testenv.apply("llama", "rollbacks/8b", json!({}));
    becomes_complete(testenv, &model);
    model
}

#[test]
fn an_edit_that_names_what_is_missing_stops_no_pod() {
    let testenv = TestEnv::new("references");
    let model = ready_model(&testenv, 1);
    testenv.kubectl("create secret generic keys --from-literal other=1");
    let (as_built, pods) = (template(&model), model.pod_names());
    let from_map = json!({"configMapKeyRef": {"name": "settings", "key": "a"}});
    for (field, value, words) in [
        ("apiKeySecretRef", json!({"name": "kyes"}), "Secret kyes does not exist, but apiKeySecretRef names it."),
        ("apiKeySecretRef", json!({"name": "keys"}), "Secret keys has no key token"),
        ("env", json!([{"name": "A", "valueFrom": from_map}]), "ConfigMap settings does not exist"),
        ("serviceAccountName", json!("../secrets/keys"), "ServiceAccount ../secrets/keys does not exist"),
        ("priorityClassName", json!("hgih"), "PriorityClass hgih does not exist"),
        ("runtimeClassName", json!("nvidai"), "RuntimeClass nvidai does not exist"),
        ("imagePullSecrets", json!([{"name": "pull"}]), "Secret pull does not exist"),
    ] {
        model.edit(json!({field: value}));
        assert_mentions(&model.becomes("Planned=False", "ReferenceNotFound"), words);
        model.becomes("Ready=True", "Serving");
        model.edit(json!({field: null}));
    }
    model.edit(json!({"model": {"huggingFace": {"tokenSecretRef": {"name": "hub"}}}}));
    assert_mentions(&model.becomes("Planned=False", "ModelAccessDenied"), "Secret hub does not exist, but model names");
    model.edit(
        json!({"model": {"huggingFace": {"tokenSecretRef": null, "cache": {"claimName": "absent"}}}, "replicas": 2}),
    );
    assert_mentions(&model.becomes("Planned=False", "InvalidSpec"), "absent does not exist");
    assert_eq!(model.deployment()["spec"]["replicas"], 2);
    assert!(template(&model) == as_built && model.pod_names().contains(&pods[0]));

    model.edit(json!({"model": {"huggingFace": {"cache": null}}, "serviceAccountName": "late"}));
    model.becomes("Planned=False", "ReferenceNotFound");
    testenv.kubectl("create serviceaccount late");
    model.becomes("Planned=True", "Fits");
}

/// With no spare GPU, so the old pod has gone by the time that the new one fails.
fn is_rolled_back(namespace: &'static str, edit: Value, failure: &[&str]) {
    let (testenv, repo) = serving_scene(namespace, 1);
    let model = testenv.apply("tiny", &repo, simulated(""));
    model.becomes("Progressing=False", "Complete");
    let (answer, plan, as_built, pods) =
        (continuation(&model, "tiny"), model.plan(), template(&model), model.pod_names());

    model.edit(edit);
    let spec = || testenv.get("imodel/tiny")["spec"].take();
    let as_edited = spec();
    let message = model.becomes("Degraded=True", "RolledBack");
    failure.iter().chain(&["not what runs"]).for_each(|words| assert_mentions(&message, words));
    assert_eq!(model.event("RolledBack"), message);
    model.becomes("Ready=True", "Serving");
    assert_ne!(model.pod_names(), pods);
    assert_eq!(
        (continuation(&model, "tiny"), model.plan(), template(&model), spec()),
        (answer, plan, as_built, as_edited)
    );
}

#[test]
fn an_edit_that_fails_its_warmup_is_rolled_back() {
    is_rolled_back("bad-warmup", simulated("wrong-result:0"), &["RuntimeFailed", "warmup"]);
}

#[test]
#[ignore = "waits for the kubelet's second try"]
fn an_edit_that_fails_its_pull_is_rolled_back() {
    is_rolled_back("bad-image", json!({"runtimeImage": "localhost/typo:1"}), &["ImageUnavailable", "localhost/typo:1"]);
}

#[test]
fn an_edit_that_stalls_is_rolled_back_whole_and_stays_so_until_its_deadline_is_raised() {
    let testenv = TestEnv::new("stalled");
    let model = ready_model(&testenv, 2);
    let (plan, as_built, pods) = (model.plan(), template(&model), model.pod_names());
    testenv.upgrade("--set runtime.image=localhost/newer:1,hub.noProxy=newer");

    model.edit(json!({"podLabels": {"edited": "once"}, "rollout": {"progressDeadlineSeconds": 2}}));
    assert_mentions(&model.becomes("Planned=False", "RolledBack"), "No progress for 2 s. Pod llama-");
    assert_eq!(model.status()["rollback"]["reason"], "ProgressDeadlineExceeded");
    eventually("only the old pod is left", || (model.pod_names() == pods).then_some(()));
    assert_eq!((model.plan(), template(&model)), (plan, as_built.clone()));

    testenv.kubectl("scale imodel/llama --replicas 2");
    model.becomes("Stalled=True", "RolledBack");
    testenv.kubectl("wait imodel/llama --for jsonpath={.status.replicas}=2 --timeout 3m");
    catch_up(&testenv);
    let settled = testenv.cluster.operator_requests(testenv.namespace).len();
    testenv.upgrade("--set runtime.image=localhost/newest:1");
    catch_up(&testenv);
    let requests = testenv.cluster.operator_requests(testenv.namespace);
    assert_eq!(Vec::from_iter(requests[settled..].iter().filter(|request| is_write(request))), [""; 0]);
    assert_eq!(template(&model), as_built);

    model.edit(json!({"rollout": {"progressDeadlineSeconds": 600}}));
    testenv.kubectl("wait imodel/llama --for jsonpath={.status.plan.runtimeImage}=localhost/newest:1 --timeout 3m");
    assert!(model.status()["rollback"].is_null());
}

#[test]
fn explain_foretells_an_edit_and_undoing_it_brings_back_the_image() {
    let testenv = TestEnv::new("undo");
    let model = ready_model(&testenv, 1);
    let as_built = template(&model);
    testenv.upgrade("--set runtime.image=localhost/newer:1");
    let folder = testenv.cluster.scratch_folder();
    fs::write(folder.join("kubeconfig"), testenv.cluster.run("kubectl config view --raw")).unwrap();
    let explain = |mut spec: Value| {
        spec["model"] = json!({"huggingFace": {"repo": "rollbacks/8b"}});
        fs::write(folder.join("model.json"), manifest("llama", spec).to_string()).unwrap();
        let mut command = testenv.cluster.operator_command(&built("shardwright-operator"), &folder.join("kubeconfig"));
        let output = command.args(["explain", "-n", "undo", "-f"]).arg(folder.join("model.json")).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    assert_mentions(&explain(json!({"replicas": 2})), "spec.replicas: 1 → 2\n  No pod would restart.");
    assert_mentions(&explain(json!({"shards": 2})), "the current plan would stay");
    assert_mentions(&explain(json!({"serviceAccountName": "nobody"})), "ServiceAccount nobody does not exist");
    let report = explain(json!({"maxContextTokens": 512}));
    let new_image = format!(r#"plan.runtimeImage: "{RUNTIME_IMAGE}" → "localhost/newer:1""#);
    for words in ["spec.maxContextTokens: unset → 512", &new_image, "The model goes down"] {
        assert_mentions(&report, words);
    }
    testenv.add_a10g_node("spare", 1);
    assert_mentions(&explain(json!({"maxContextTokens": 512})), "each new one first");

    model.edit(json!({"maxContextTokens": 512}));
    becomes_complete(&testenv, &model);
    assert_eq!(model.plan()["runtimeImage"], "localhost/newer:1");
    model.edit(json!({"maxContextTokens": null}));
    model.becomes("Planned=True", "Fits");
    assert_eq!(template(&model), as_built);
}

#[test]
fn an_edit_that_waits_for_a_node_is_not_rolled_back_to_a_pool_that_has_gone() {
    let testenv = TestEnv::new("pool-gone");
    let model = ready_model(&testenv, 1);
    testenv.kubectl("delete node gpu");
    testenv.kubectl("delete pods --all --force");
    model.edit(json!({"gpu": {"type": "L40S"}}));
    model.becomes("Progressing=True", "WaitingForNode");
    model.edit(json!({"rollout": {"progressDeadlineSeconds": 1}}));
    std::thread::sleep(std::time::Duration::from_secs(3));
    model.becomes("Progressing=True", "WaitingForNode");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn an_edit_is_not_rolled_back_to_a_revision_whose_secret_is_gone_and_a_replan_tries_it_again() {
    let testenv = TestEnv::new("pruned");
    let model = ready_model(&testenv, 2);
    testenv.kubectl("create secret generic old --from-literal token=1");
    model.edit(json!({"apiKeySecretRef": {"name": "old"}}));
    becomes_complete(&testenv, &model);
    testenv.kubectl("delete secret old");
    testenv.kubectl("delete pods --all --force");
    model.edit(json!({"apiKeySecretRef": null, "maxContextTokens": 512, "rollout": {"progressDeadlineSeconds": 1}}));
    model.becomes("Planned=True", "Fits");
    // The deadline waits for a pod that drains, and no kubelet ends it here.
    testenv.kubectl("delete pods --all --force");
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert!(model.status()["rollback"].is_null());
    testenv.kubectl("create secret generic old --from-literal token=1");
    model.becomes("Planned=False", "RolledBack");

    testenv.kubectl("delete secret old");
    testenv.kubectl("annotate imodel/llama shardwright.dev/replan=again");
    model.becomes("Planned=True", "Fits");
}

#[test]
fn replicas_that_a_claim_cannot_hold_are_not_started() {
    let testenv = TestEnv::new("one-pod");
    let model = ready_model(&testenv, 2);
    let spec = json!({"accessModes": ["ReadWriteOncePod"], "resources": {"requests": {"storage": "100Gi"}}});
    testenv
        .create(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "c"}, "spec": spec}));
    model.edit(json!({"model": {"huggingFace": {"cache": {"claimName": "c"}}}}));
    model.becomes("Planned=True", "Fits");
    model.edit(json!({"replicas": 3}));
    assert_mentions(&model.becomes("Planned=False", "InvalidSpec"), "cannot exceed 1");
    assert_eq!(model.deployment()["spec"]["replicas"], 1);
}

#[test]
fn a_model_whose_nodes_are_gone_is_scaled_and_counted() {
    let testenv = TestEnv::new("no-nodes");
    let model = ready_model(&testenv, 1);
    testenv.kubectl("delete node gpu");
    testenv.kubectl("delete pods --all --force");
    for replicas in [0, 3] {
        testenv.kubectl(&format!("scale imodel/llama --replicas {replicas}"));
        eventually("the pods follow", || (model.pods().len() == replicas).then_some(()));
        let count = format!("shardwright_operator_models_without_nodes {}\n", replicas.min(1));
        eventually(&count, || {
            let operator = testenv.get(&format!("pods -n {OPERATOR_NAMESPACE}"))["items"][0]["status"]["podIP"].take();
            let metrics = testenv.cluster.curl(&format!("http://{}:8080/metrics", operator.as_str()?), None).ok()?;
            metrics.contains(&count).then_some(())
        });
    }
}

#[test]
fn a_blocked_edit_leaves_the_plan_that_runs_in_the_status() {
    let testenv = TestEnv::new("blocked");
    let model = ready_model(&testenv, 2);
    let plan = model.plan();
    let (api, name) = ("admissionregistration.k8s.io/v1", json!({"name": "blocked"}));
    let deployments =
        json!({"apiGroups": ["apps"], "apiVersions": ["v1"], "operations": ["*"], "resources": ["deployments"]});
    let rule = json!({"expression": "!('forbidden' in object.spec.template.metadata.labels)", "reason": "Forbidden"});
    let policy = json!({"matchConstraints": {"resourceRules": [deployments]}, "validations": [rule]});
    testenv.create(json!({"apiVersion": api, "kind": "ValidatingAdmissionPolicy", "metadata": name, "spec": policy}));
    let binding = json!({"policyName": "blocked", "validationActions": ["Deny"]});
    testenv.create(
        json!({"apiVersion": api, "kind": "ValidatingAdmissionPolicyBinding", "metadata": name, "spec": binding}),
    );
    let labelled = json!({"spec": {"template": {"metadata": {"labels": {"forbidden": "1"}}}}});
    let try_patch = "patch deployment/llama --dry-run=server --patch-file /dev/stdin";
    eventually("the policy is in force", || testenv.try_kubectl(try_patch, &labelled).err());

    model.edit(json!({"podLabels": {"forbidden": "1"}, "maxContextTokens": 512, "replicas": 2}));
    model.becomes("Degraded=True", "AdmissionDenied");
    assert_eq!((model.plan(), &model.deployment()["spec"]["replicas"]), (plan, &json!(2)));
    testenv.kubectl("delete validatingadmissionpolicybinding,validatingadmissionpolicy blocked");
    testenv.kubectl("wait imodel/llama --for jsonpath={.status.plan.maxContextTokens}=512 --timeout 3m");
}

#[test]
fn what_another_operator_stored_is_read_again_or_reported_and_the_commit_is_kept() {
    let testenv = TestEnv::new("stored");
    let model = ready_model(&testenv, 2);
    let (plan, as_built) = (model.plan(), template(&model));
    testenv.cluster.publish_known_config("rollbacks/8b", "llama-2-13b");

    let schema = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/plan/properties";
    let allow_shards_from = |least: i32| {
        let patch = "patch crd inferencemodels.shardwright.dev --type json --patch-file /dev/stdin";
        testenv
            .try_kubectl(patch, &json!([{"op": "add", "path": format!("{schema}/shards/minimum"), "value": least}]))
            .unwrap();
    };
    allow_shards_from(-1);
    let damage = "patch imodel/llama --subresource status --type merge --patch-file /dev/stdin";
    eventually("the schema is in force", || {
        testenv.try_kubectl(damage, &json!({"status": {"plan": {"shards": -1}}})).ok()
    });
    assert_mentions(&model.event("StatusUnreadable"), "plan: invalid value");
    allow_shards_from(0);
    assert_eq!((model.plan(), template(&model)), (plan.clone(), as_built));

    // Without a field that this operator sizes by. An edit that fits no node is judged by the stored config alone.
    let pruned = model.status()["source"]["config"].as_str().unwrap().replace("num_key_value_heads", "dropped");
    patch_status(&testenv, "imodel/llama", json!({"source": {"config": pruned, "operatorDigest": null}}));
    model.edit(json!({"shards": 4}));
    model.becomes("Planned=False", "InsufficientGpuMemory");
    let source = model.status()["source"].take();
    assert_mentions(source["config"].as_str().unwrap(), "num_key_value_heads");
    assert_eq!(source["commit"], plan["commit"]);
}

#[test]
fn a_resource_that_no_operator_has_seen_is_not_current_for_kstatus() {
    let testenv = TestEnv::new("unseen");
    let model = manifest("llama", json!({"model": {"huggingFace": {"repo": "rollbacks/absent"}}}));
    let created: Value = serde_json::from_str(&testenv.try_kubectl("create -f - -o json", &model).unwrap()).unwrap();
    assert_eq!(created["status"]["observedGeneration"], -1);
}
