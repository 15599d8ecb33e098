//! Replicas that span nodes: with pods that really run, and on nodes without a kubelet.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use serde_json::{Value, json};
use shardwright_cluster::{Model, TestEnv, assert_mentions, built, eventually, is_write, manifest};

use crate::rest::catch_up;
use crate::rollbacks::{becomes_complete, patch_status};
use crate::{continuation, serving_scene, with};

const REPO: &str = "groups/70b";

fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

/// The groups that have pods which are not being deleted.
fn groups(model: &Model) -> BTreeSet<String> {
    model
        .pods()
        .iter()
        .filter_map(|pod| pod["metadata"]["labels"]["shardwright.dev/group"].as_str().map(str::to_owned))
        .collect()
}

fn nodes(model: &Model) -> BTreeSet<String> {
    model.pods().iter().filter_map(|pod| pod["spec"]["nodeName"].as_str().map(str::to_owned)).collect()
}

/// The pods that the model's Service selects.
fn backends(testenv: &TestEnv, service: &str) -> Vec<String> {
    let selector = testenv.get(&format!("service/{service}"))["spec"]["selector"].take();
    let terms =
        Vec::from_iter(selector.as_object().unwrap().iter().map(|(key, value)| format!("{key}={}", text(value))));
    let pods = testenv.get(&format!("pods -l {}", terms.join(",")));
    pods["items"].as_array().unwrap().iter().map(|pod| text(&pod["metadata"]["name"])).collect()
}

/// Does the missing kubelet's part for the pods that are being deleted.
fn end_deleted_pods(testenv: &TestEnv) {
    for pod in testenv.get("pods")["items"].as_array().unwrap() {
        if pod["metadata"]["deletionTimestamp"].is_string() {
            _ = testenv.try_kubectl(&format!("delete pod {} --force", text(&pod["metadata"]["name"])), &Value::Null);
        }
    }
}

/// So many nodes of four A10Gs without a kubelet. Llama-2-70B takes two.
fn scene(namespace: &'static str, nodes: u32) -> TestEnv {
    let testenv = TestEnv::new(namespace);
    testenv.cluster.publish_known_config(REPO, "llama-2-70b");
    (0..nodes).for_each(|index| testenv.add_a10g_node(&format!("gpu-{index}"), 4));
    testenv
}

fn explain(testenv: &TestEnv, fields: Value) -> String {
    let folder = testenv.cluster.scratch_folder();
    fs::write(folder.join("kubeconfig"), testenv.cluster.run("kubectl config view --raw")).unwrap();
    let spec = with(fields, json!({"model": {"huggingFace": {"repo": REPO}}}));
    fs::write(folder.join("model.json"), manifest("llama", spec).to_string()).unwrap();
    let mut command = testenv.cluster.operator_command(&built("shardwright-operator"), &folder.join("kubeconfig"));
    let output =
        command.args(["explain", "-n", testenv.namespace, "-f"]).arg(folder.join("model.json")).output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// A group of two that runs on the CPU and is Ready, and the answer that it shares with the model in one pod.
fn running_group<'a>(testenv: &'a TestEnv, repo: &str) -> (Model<'a>, Value) {
    let whole = testenv.apply("whole", repo, json!({"device": "cpu"}));
    whole.becomes("Planned=True", "Fits");
    // One byte too few for the whole model. The one node that runs pods then takes both members.
    let limits = json!({"memory": whole.plan()["hostMemoryBytes"].as_u64().unwrap() - 1});
    let model = testenv.apply("split", repo, json!({"device": "cpu", "maxNodes": 2, "resources": {"limits": limits}}));
    model.becomes("Ready=True", "Serving");
    whole.becomes("Ready=True", "Serving");
    let expected = continuation(&whole, repo);
    assert_eq!(continuation(&model, repo), expected);
    (model, expected)
}

fn kill(testenv: &TestEnv, pod: &str) {
    let container = text(&testenv.get(&format!("pod/{pod}"))["status"]["containerStatuses"][0]["containerID"]);
    testenv.cluster.run(&format!("ctr -n k8s.io tasks kill -s KILL {}", container.trim_start_matches("containerd://")));
}

#[test]
fn a_group_becomes_ready_answers_loses_a_worker_and_returns_by_itself() {
    let (testenv, repo) = serving_scene("group", 0);
    let (model, expected) = running_group(&testenv, &repo);
    let (status, group) = (model.status(), groups(&model).pop_first().unwrap());
    assert_eq!(json!([status["plan"]["nodes"], status["replicas"], status["readyReplicas"]]), json!([2, 1, 1]));
    assert_eq!(backends(&testenv, "split"), [format!("{group}-0")]);
    let key = || testenv.get(&format!("secret/{group}"))["data"]["key"].take();
    let first_key = key();

    kill(&testenv, &format!("{group}-1"));
    let fault = format!("Member 1 (pod {group}-1), on node node-0, is at fault.");
    assert_mentions(&model.event("RuntimeFailed"), &fault);
    eventually("both members have started again", || {
        model.pods().iter().all(|pod| pod["status"]["containerStatuses"][0]["restartCount"] != 0).then_some(())
    });
    model.becomes("Degraded=False", "NoFailures");
    model.becomes("Ready=True", "Serving");
    assert_eq!((continuation(&model, &repo), key()), (expected, first_key));

    testenv.kubectl("delete imodel --all");
    let left = || testenv.kubectl("get statefulsets,services,secrets,networkpolicies -o name");
    eventually("nothing is left", || left().is_empty().then_some(()));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_group_rolls_with_no_failed_request_and_drains_for_an_eviction() {
    let (testenv, repo) = serving_scene("drains", 0);
    let (model, expected) = running_group(&testenv, &repo);
    let (first, url) = (groups(&model).pop_first().unwrap(), model.url("/v1/completions"));
    let request = json!({"model": repo, "prompt": "go", "max_tokens": 4});
    model.edit(json!({"podLabels": {"edited": "once"}}));
    eventually("the first group is gone", || {
        testenv.cluster.curl(&url, Some(&request)).unwrap();
        (!testenv.kubectl("get statefulsets -o name").contains(&first)).then_some(())
    });

    let second = groups(&model).pop_first().unwrap();
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": format!("{second}-1")}});
    let evict = format!("create --raw /api/v1/namespaces/drains/pods/{second}-1/eviction -f -");
    eventually("the budget allows an eviction", || testenv.try_kubectl(&evict, &eviction).ok());
    eventually("the leader has drained, and started again", || {
        let leader = testenv.get(&format!("pod/{second}-0"))["status"]["containerStatuses"][0].take();
        (leader["lastState"]["terminated"]["exitCode"] == 0 && leader["ready"] == true).then_some(())
    });
    model.becomes("Ready=True", "Serving");
    assert_eq!(continuation(&model, &repo), expected);
    assert_eq!(testenv.kubectl("get events -o name --field-selector reason=RuntimeFailed"), "");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn of_two_half_scheduled_groups_one_lets_go_and_the_other_gets_both_nodes() {
    let testenv = scene("halves", 2);
    // No scheduler has this name, so the test can give each group one node.
    let fields = json!({"maxNodes": 2, "schedulerName": "by-hand"});
    let bind = |model: &Model, node: &str| {
        let pending = || model.pods().into_iter().find(|pod| pod["spec"]["nodeName"].is_null());
        let pod = eventually("a member is pending", pending)["metadata"]["name"].take();
        testenv.create(
            json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod}, "target": {"name": node}}),
        );
    };
    let older = testenv.apply("older", REPO, fields.clone());
    bind(&older, "gpu-0");
    // Creation times are in whole seconds.
    std::thread::sleep(std::time::Duration::from_secs(1));
    let younger = testenv.apply("younger", REPO, fields);
    bind(&younger, "gpu-1");

    eventually("the younger group lets go", || younger.pods().is_empty().then_some(()));
    assert_eq!(nodes(&older), BTreeSet::from(["gpu-0".to_owned()]));
    end_deleted_pods(&testenv);
    bind(&older, "gpu-1");
    assert_mentions(&younger.becomes("Progressing=True", "WaitingForGpus"), "waits for 2 nodes with 4 × NVIDIA-A10G");
    assert_eq!(younger.status()["replicas"], 1);

    older.edit(json!({"replicas": 0}));
    eventually("the younger group starts again, now that it fits", || {
        end_deleted_pods(&testenv);
        (younger.pods().len() == 2).then_some(())
    });
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn scaling_rollouts_rollbacks_and_explain_count_groups() {
    let testenv = scene("counted", 4);
    assert_mentions(&explain(&testenv, json!({})), "maxNodes 2");
    let report = explain(&testenv, json!({"maxNodes": 4}));
    assert_mentions(&report, "would run on 2 nodes of 4 × NVIDIA-A10G");
    assert_mentions(&report, "replicas that the free GPUs hold: 2");

    let model = testenv.apply("llama", REPO, json!({"maxNodes": 4}));
    becomes_complete(&testenv, &model);
    assert_eq!(testenv.kubectl("get deployments -o name"), "");
    assert_mentions(&explain(&testenv, json!({"maxNodes": 4, "maxContextTokens": 512})), "each new one first");
    testenv.kubectl("scale imodel/llama --replicas 2");
    becomes_complete(&testenv, &model);
    let scale = testenv.get("imodel/llama --subresource scale")["status"].take();
    assert_eq!((&scale["replicas"], nodes(&model).len()), (&json!(2), 4));
    assert_eq!(testenv.kubectl(&format!("get pods -o name -l {}", text(&scale["selector"]))).lines().count(), 2);
    assert_mentions(&explain(&testenv, json!({"maxNodes": 4, "maxContextTokens": 512})), "with fewer replicas");

    // There is no spare node, so one old group goes first, and only one.
    let first = groups(&model);
    model.edit(json!({"maxContextTokens": 512}));
    eventually("an old group gives way", || (groups(&model).intersection(&first).count() == 1).then_some(()));
    catch_up(&testenv);
    assert_eq!(groups(&model).intersection(&first).count(), 1);
    becomes_complete(&testenv, &model);
    assert!(groups(&model).is_disjoint(&first));
    model.edit(json!({"replicas": 1}));
    becomes_complete(&testenv, &model);
    let objects = || testenv.kubectl("get statefulsets,secrets,networkpolicies -o name").lines().count();
    eventually("the other groups' objects are gone", || {
        end_deleted_pods(&testenv);
        (objects() == 3).then_some(())
    });

    let serving = groups(&model);
    model.edit(json!({"maxContextTokens": 256}));
    let failing = eventually("a new group has its nodes", || {
        groups(&model).difference(&serving).next().cloned().filter(|_| nodes(&model).len() == 4)
    });
    let report = json!({"cause": "failed", "message": "lost a worker", "nodeRank": 1}).to_string();
    let container = json!({
        "name": "runtime", "image": "", "imageID": "", "ready": false, "restartCount": 1,
        "lastState": {"terminated": {"exitCode": 1, "message": report}},
    });
    patch_status(&testenv, &format!("pod/{failing}-0"), json!({"containerStatuses": [container]}));
    assert_mentions(
        &model.becomes("Degraded=True", "RolledBack"),
        &format!("Member 1 (pod {failing}-1), on node gpu-"),
    );
    eventually("only the group that served is left", || {
        end_deleted_pods(&testenv);
        (objects() == 3 && groups(&model) == serving).then_some(())
    });
    assert_eq!(model.plan()["maxContextTokens"], 512);

    catch_up(&testenv);
    let writes = || {
        testenv
            .cluster
            .operator_requests(testenv.namespace)
            .into_iter()
            .filter(|each| is_write(each) && each.contains("/llama"))
            .count()
    };
    let before = writes();
    testenv.kubectl("label node gpu-0 new=label");
    catch_up(&testenv);
    assert_eq!(writes(), before);
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_model_moves_from_a_deployment_to_a_group_and_back_and_no_worker_gets_traffic() {
    let testenv = scene("moves", 3);
    let model = testenv.apply("llama", REPO, json!({"quantization": "int4"}));
    becomes_complete(&testenv, &model);
    let single = model.pod_names();

    model.edit(json!({"quantization": null, "maxNodes": 2}));
    eventually("the group has its nodes", || (nodes(&model).len() == 3).then_some(()));
    assert_eq!(backends(&testenv, "llama"), single);
    becomes_complete(&testenv, &model);
    end_deleted_pods(&testenv);
    let leader = [format!("{}-0", groups(&model).pop_first().unwrap())];
    assert_eq!(
        (backends(&testenv, "llama"), model.deployment()["spec"]["replicas"].take()),
        (leader.to_vec(), json!(0))
    );

    model.edit(json!({"quantization": "int4", "maxNodes": null}));
    eventually("the pod has its node", || (nodes(&model).len() == 3).then_some(()));
    assert_eq!(backends(&testenv, "llama"), leader);
    becomes_complete(&testenv, &model);
    eventually("the Service is as it was", || {
        end_deleted_pods(&testenv);
        (testenv.get("service/llama")["spec"]["selector"] == json!({"shardwright.dev/model": "llama"})).then_some(())
    });
    assert_eq!(backends(&testenv, "llama"), model.pod_names());
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_group_keeps_to_a_rack_widens_no_policy_and_is_replaced_when_a_node_dies() {
    let testenv = scene("racks", 5);
    testenv.kubectl("label node gpu-0 rack=a");
    testenv.kubectl("label node gpu-1 gpu-2 rack=b");
    let model = testenv.apply("llama", REPO, json!({"maxNodes": 2, "group": {"topologyKey": "rack"}}));
    becomes_complete(&testenv, &model);
    assert_eq!(Vec::from_iter(nodes(&model)), ["gpu-1", "gpu-2"]);
    let group = groups(&model).pop_first().unwrap();

    let rules = || testenv.get(&format!("networkpolicy/{group}"))["spec"]["ingress"].as_array().unwrap().len();
    assert_eq!(rules(), 2);
    testenv.create(json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"name": "closed", "labels": {"shardwright.dev/model": "llama"}},
        "spec": {"podSelector": {}},
    }));
    eventually("the group's policy no longer opens the HTTP port", || (rules() == 1).then_some(()));

    testenv.kubectl(&format!("set env statefulset/{group} BY_HAND=1"));
    let is_edited = || testenv.get(&format!("statefulset/{group}"))["spec"].to_string().contains("BY_HAND");
    eventually("the hand edit is undone", || (!is_edited()).then_some(()));

    // What the node controller and the eviction of tainted pods do. The pod then stays, as on a dead node.
    testenv.kubectl("label node gpu-3 gpu-4 rack=c");
    testenv.kubectl("taint node gpu-2 node.kubernetes.io/unreachable:NoSchedule");
    testenv.kubectl("delete pods --field-selector spec.nodeName=gpu-2 --wait=false");
    eventually("another group has another rack", || {
        (Vec::from_iter(nodes(&model)) == ["gpu-3", "gpu-4"]).then_some(())
    });
    assert!(!groups(&model).contains(&group));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn what_keeps_a_group_from_its_pods_is_named() {
    let testenv = scene("refused", 2);
    for (fields, words) in [
        (json!({"maxNodes": 65}), "maxNodes"),
        (json!({"group": {"topologyKey": "rack"}}), "unless maxNodes is above 1"),
        (json!({"maxNodes": 2, "group": {"topologyKey": "a rack"}}), "topologyKey"),
        (json!({"maxNodes": 2, "group": {"resources": {"memory": "1Gi"}}}), "only network devices"),
    ] {
        assert_mentions(&testenv.try_apply("llama", REPO, fields).err().unwrap(), words);
    }
    let model = testenv.apply("llama", REPO, json!({"maxNodes": 2, "podLabels": {"a label": "1"}}));
    assert_mentions(&model.becomes("Planned=False", "InvalidSpec"), "a label");
    model.edit(json!({"podLabels": null, "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}));
    assert_mentions(&model.becomes("Degraded=True", "AdmissionDenied"), "violates PodSecurity");
    model.edit(json!({"securityContext": null}));
    becomes_complete(&testenv, &model);

    // A new key would not be the one that the leader has, so the whole group is replaced.
    let group = groups(&model).pop_first().unwrap();
    testenv.kubectl(&format!("delete secret/{group}"));
    let waiting = json!({"waiting": {"reason": "CreateContainerConfigError", "message": "secret not found"}});
    let container =
        json!({"name": "runtime", "image": "", "imageID": "", "ready": false, "restartCount": 1, "state": waiting});
    let unready = json!([{"type": "Ready", "status": "False"}]);
    patch_status(&testenv, &format!("pod/{group}-1"), json!({"containerStatuses": [container], "conditions": unready}));
    eventually("another group is made", || groups(&model).pop_first().filter(|other| *other != group));
    assert!(!testenv.kubectl("get secrets -o name").contains(&group));

    testenv.cluster.publish_known_config("meta-llama/Llama-3.1-405B-Instruct", "llama-3.1-405b");
    testenv.cluster.hub.gate("meta-llama/Llama-3.1-405B-Instruct", "hf_made_up");
    testenv.kubectl("create secret generic hf-token --from-literal token=hf_made_up");
    testenv.kubectl("apply -f examples/multi-node.yaml");
    let example = testenv.model("llama-405b");
    assert_mentions(&example.becomes("Progressing=True", "WaitingForNode"), "2 nodes with 8 × ");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_quota_for_half_a_group_stays_the_reason_and_a_refused_service_stops_no_scaling() {
    let testenv = scene("rationed", 4);
    testenv.kubectl("create quota gpus --hard requests.nvidia.com/gpu=4");
    let model = testenv.apply("llama", REPO, json!({"maxNodes": 2}));
    assert_mentions(&model.becomes("Degraded=True", "AdmissionDenied"), "exceeded quota");
    eventually("the group lets go", || model.pods().is_empty().then_some(()));
    end_deleted_pods(&testenv);
    let is_denied = |condition: &Value| condition["type"] == "Degraded" && condition["reason"] == "AdmissionDenied";
    model.becomes("Progressing=False", "AdmissionDenied");
    assert!(model.status()["conditions"].as_array().unwrap().iter().any(is_denied), "{}", model.status());
    testenv.kubectl("delete quota gpus");
    becomes_complete(&testenv, &model);

    // The annotations of one object may have 256 KiB together.
    model.edit(json!({"serviceAnnotations": {"note": "a".repeat(300_000)}, "replicas": 2}));
    eventually("a second group", || (groups(&model).len() == 2).then_some(()));
    assert!(testenv.get("service/llama")["metadata"]["annotations"]["note"].is_null());

    // That Service cannot be made to select a Deployment's pods, so the groups stay.
    model.edit(json!({"maxNodes": 1, "quantization": "int4", "maxModelLen": 2048}));
    eventually("the Deployment", || testenv.try_kubectl("get deployment/llama", &Value::Null).ok());
    std::thread::sleep(Duration::from_secs(5));
    let sets = testenv.get("statefulsets");
    assert_eq!(Vec::from_iter(sets["items"].as_array().unwrap().iter().map(|set| &set["spec"]["replicas"])), [2, 2]);
}
