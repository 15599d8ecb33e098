use serde_json::{Value, json};
use shardwright_crds::Plan;
use shardwright_planner::PLAN_VERSION;

use super::GroupBuilder;
use crate::fixtures::*;
use crate::groups::GroupSet;
use crate::settings::Settings;

fn template(fields: Value) -> Value {
    let spec = spec(fields);
    json!(deployment(&spec, &plan(LLAMA_8B, &spec, &[a10g(4)]).unwrap()))["spec"]["template"].take()
}

fn container(fields: Value) -> Value {
    template(fields)["spec"]["containers"][0].take()
}

fn command_line(fields: Value) -> String {
    serde_json::from_value::<Vec<String>>(container(fields)["args"].take()).unwrap().join(" ")
}

fn all_sizes() -> Value {
    json!({
        "shards": 2, "memoryFraction": 0.8, "maxContextTokens": 4096, "minConcurrentSequences": 3,
        "batch": {"maxTokens": 512, "maxSequences": 16}, "quantization": "int4", "kvCacheDtype": "fp8",
    })
}

#[test]
fn the_whole_plan_becomes_one_document() {
    let document = json!({
        "version": PLAN_VERSION, "shards": 2, "memoryFraction": 0.8, "maxContextTokens": 4096,
        "minConcurrentSequences": 3, "maxBatchTokens": 512, "maxBatchSequences": 16,
        "quantization": "int4", "kvCacheDtype": "fp8",
    });
    assert_eq!(
        command_line(all_sizes()),
        format!(
            "serve meta/llama --revision c0ffee --device cuda --plan {document} --host :: --port 8000 \
             --served-model-name llama --served-model-name meta/llama --drain-timeout 300 \
             --termination-log /dev/termination-log"
        )
    );
    assert!(command_line(json!({"servedModelNames": ["gpt"]})).contains("8000 --served-model-name gpt --drain"));
}

#[test]
fn a_plan_of_version_1_becomes_flags() {
    let spec = spec(all_sizes());
    let plan = Plan { version: 1, ..plan(LLAMA_8B, &spec, &[a10g(4)]).unwrap() };
    let arguments = json!(deployment(&spec, &plan))["spec"]["template"]["spec"]["containers"][0]["args"].take();
    assert_eq!(
        serde_json::from_value::<Vec<String>>(arguments).unwrap().join(" "),
        "serve meta/llama --revision c0ffee --plan-version 1 --device cuda --shards 2 --memory-fraction 0.8 \
         --max-context 4096 --min-concurrent-sequences 3 --max-batch-tokens 512 --max-batch-sequences 16 \
         --quantization int4 --kv-cache-dtype fp8 --host 0.0.0.0 --port 8000 --served-model-name llama \
         --served-model-name meta/llama --drain-timeout 300 --termination-log /dev/termination-log"
    );
}

#[test]
fn the_parsers_become_flags() {
    let line = command_line(json!({"toolCallParser": "hermes", "reasoningParser": "qwen3"}));
    assert!(line.ends_with(" --tool-call-parser=hermes --reasoning-parser=qwen3"), "{line}");
}

#[test]
fn a_chat_template_reaches_the_flag_through_a_variable_that_is_not_expanded() {
    let variable = |template| {
        let fields = json!({"chatTemplate": template});
        assert!(command_line(fields.clone()).ends_with(" --chat-template-text=$(SHARDWRIGHT_CHAT_TEMPLATE_TEXT)"));
        let last = container(fields)["env"].as_array_mut().unwrap().pop().unwrap();
        assert_eq!(last["name"], "SHARDWRIGHT_CHAT_TEMPLATE_TEXT");
        last
    };
    assert_eq!(variable(json!({"inline": "{{ a }} $(HF_TOKEN) $$"}))["value"], "{{ a }} $$(HF_TOKEN) $$$$");
    let reference = json!({"configMapKeyRef": {"name": "templates", "key": "chat.jinja"}});
    assert_eq!(variable(reference.clone())["valueFrom"], reference);
}

#[test]
fn an_edit_of_the_chat_template_replaces_the_pods() {
    let [before, after] = ["{{ a }}", "{{ b }}"].map(|text| spec(json!({"chatTemplate": {"inline": text}})));
    let [first, second] = [&before, &after].map(|spec| plan(LLAMA_8B, spec, &[a10g(4)]).unwrap());
    let edited = deployment_by(&Settings::default(), Some(&deployment(&before, &first)), &after, &second);
    assert!(json!(edited)["spec"]["template"].to_string().contains("{{ b }}"));
}

#[test]
fn a_cpu_pod_asks_for_nothing_of_a_gpu() {
    let pod = template(json!({"device": "cpu", "shards": 2})).to_string();
    for trace in ["nvidia.com", "memoryFraction", "/dev/shm"] {
        assert!(!pod.contains(trace), "{trace} in {pod}");
    }
}

#[test]
fn only_a_sharded_gpu_pod_gets_shared_memory() {
    let shm = json!({"name": "shm", "emptyDir": {"medium": "Memory"}});
    let has_shm =
        |shards: u32| template(json!({"shards": shards}))["spec"]["volumes"].as_array().unwrap().contains(&shm);
    assert!(has_shm(2) && !has_shm(1));
}

#[test]
fn the_users_resources_replace_the_planned_ones() {
    let resources = json!({"requests": {"cpu": 4}, "limits": {"memory": "8Gi"}});
    let resources = &container(json!({"shards": 2, "resources": resources}))["resources"];
    // 14.96 GiB of weights, and 256 MiB.
    assert_eq!(resources["requests"], json!({"cpu": "4", "ephemeral-storage": "15573Mi", "nvidia.com/gpu": "2"}));
    assert_eq!(resources["limits"], json!({"memory": "8Gi", "nvidia.com/gpu": "2"}));
}

#[test]
fn the_users_variables_replace_the_operators() {
    let own = json!({"name": "HF_ENDPOINT", "value": "http://nearer"});
    let environment = container(json!({"env": [own]}))["env"].take();
    let endpoints: Vec<_> =
        environment.as_array().unwrap().iter().filter(|each| each["name"] == "HF_ENDPOINT").collect();
    assert_eq!(endpoints, [&own]);
}

#[test]
fn every_term_of_the_users_affinity_is_narrowed_to_the_pool() {
    let term = |key| json!({"matchExpressions": [{"key": key, "operator": "DoesNotExist"}]});
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let affinity = json!({"nodeAffinity": {required: {"nodeSelectorTerms": [term("a"), term("b"), {}]}}});
    let template = template(json!({"affinity": affinity}));
    let terms = &template["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"];
    for (index, key) in ["a", "b"].into_iter().enumerate() {
        assert_eq!(terms[index]["matchExpressions"][0]["key"], key);
        assert_eq!(terms[index]["matchExpressions"][1]["values"], json!(["NVIDIA-A10G"]));
    }
    assert_eq!(terms[2], json!({}), "a term that matched no node must not come to match the pool");
}

#[test]
fn pod_settings_reach_the_pod() {
    let settings = json!({
        "nodeSelector": {"nvidia.com/gpu.count": "4"},
        "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
        "serviceAccountName": "models",
        "priorityClassName": "high",
        "runtimeClassName": "nvidia",
        "schedulerName": "volcano",
        "imagePullSecrets": [{"name": "registry"}],
    });
    let pod = template(settings.clone());
    for (field, value) in settings.as_object().unwrap() {
        assert_eq!(&pod["spec"][field], value, "{field}");
    }
    let pod = template(json!({"podLabels": {"a": "1"}, "podAnnotations": {"b": "2"}, "tolerations": [{"key": "c"}]}));
    assert_eq!(pod["metadata"]["labels"]["a"], "1");
    assert_eq!(pod["metadata"]["annotations"]["b"], "2");
    assert_eq!(pod["spec"]["tolerations"], json!([{"key": "c"}, {"key": "nvidia.com/gpu", "operator": "Exists"}]));
}

#[test]
fn security_contexts_are_merged_over_the_defaults() {
    let (pod, container) = (json!({"runAsUser": 1000}), json!({"capabilities": {"add": ["IPC_LOCK"]}}));
    let mut expected = template(json!({}))["spec"].take();
    expected["securityContext"]["runAsUser"] = 1000.into();
    expected["containers"][0]["securityContext"]["capabilities"] = json!({"add": ["IPC_LOCK"], "drop": ["ALL"]});
    assert_eq!(template(json!({"podSecurityContext": pod, "securityContext": container}))["spec"], expected);
}

#[test]
fn the_api_key_is_always_a_variable_and_also_a_file_unless_the_user_sets_that_variable() {
    let key = json!({"name": "keys", "key": "api"});
    let names = |fields| {
        let variables = container(fields)["env"].take();
        let names = variables.as_array().unwrap().iter().map(|variable| variable["name"].as_str().unwrap().to_owned());
        Vec::from_iter(names.filter(|name| name.contains("API_KEY")))
    };
    assert_eq!(names(json!({"apiKeySecretRef": key})), ["SHARDWRIGHT_API_KEY", "SHARDWRIGHT_API_KEY_FILE"]);
    let own = json!({"name": "SHARDWRIGHT_API_KEY", "value": "mine"});
    assert_eq!(names(json!({"apiKeySecretRef": key, "env": [own]})), ["SHARDWRIGHT_API_KEY"]);
}

#[test]
fn istios_sidecar_is_told_to_outlast_the_drain_unless_the_user_says_otherwise() {
    let annotations = |own| template(json!({"podAnnotations": own}))["metadata"]["annotations"].take();
    let (native, ours) = ("sidecar.istio.io/nativeSidecar", annotations(json!({})));
    let config: Value = serde_json::from_str(ours["proxy.istio.io/config"].as_str().unwrap()).unwrap();
    assert_eq!([&ours[native], &config["proxyMetadata"]["EXIT_ON_ZERO_ACTIVE_CONNECTIONS"]], ["true"; 2]);
    assert_eq!(annotations(json!({native: "false"}))[native], "false");
}

#[test]
fn scaling_replaces_no_pod() {
    assert_eq!(template(json!({"replicas": 1})), template(json!({"replicas": 5})));
}

#[test]
fn the_kubelet_waits_for_the_drain_that_was_asked_for() {
    let fields = json!({"rollout": {"drainSeconds": 900}});
    assert!(command_line(fields.clone()).contains("--drain-timeout 900"));
    assert_eq!(template(fields)["spec"]["terminationGracePeriodSeconds"], 908);
}

#[test]
fn another_operator_keeps_the_template_of_a_plan_but_not_a_hand_edit() {
    let (first_spec, edited_spec) = (spec(json!({})), spec(json!({"shards": 2})));
    let [first, edited] = [&first_spec, &edited_spec].map(|spec| plan(LLAMA_8B, spec, &[a10g(4)]).unwrap());
    let built = deployment(&first_spec, &first);
    let mut live = built.clone();
    live.spec.as_mut().unwrap().template.spec.as_mut().unwrap().containers[0].image = Some("by-hand".to_owned());

    let later = Settings { hub_endpoint: "http://later".to_owned(), ..Default::default() };
    assert_eq!(deployment_by(&later, Some(&live), &first_spec, &first), built);
    assert!(
        json!(deployment_by(&later, Some(&live), &edited_spec, &edited))["spec"].to_string().contains("http://later")
    );
}

fn group(mut fields: Value, domain: Option<&str>) -> Value {
    fields["maxNodes"] = 2.into();
    fields["gpu"] = json!({"type": "A10G", "perNode": 4});
    let spec = spec(fields);
    json!(stateful_set("g", &spec, &plan(LLAMA_70B, &spec, &[]).unwrap(), domain))
}

#[test]
fn max_nodes_and_group_change_nothing_for_a_model_that_one_node_holds() {
    let fields = json!({"maxNodes": 4, "group": {"topologyKey": "rack", "resources": {"rdma/ib": "1"}}});
    assert_eq!(template(fields), template(json!({})));
}

#[test]
fn a_member_learns_its_rank_its_leader_and_its_key() {
    let set = group(json!({}), None)["spec"].take();
    assert_eq!(json!([set["replicas"], set["podManagementPolicy"], set["serviceName"]]), json!([2, "Parallel", "g"]));
    let container = &set["template"]["spec"]["containers"][0];
    let line = serde_json::from_value::<Vec<String>>(container["args"].clone()).unwrap().join(" ");
    let flags = "--nnodes 2 --node-rank $(SHARDWRIGHT_POD_INDEX) --master-port 29501 --master-addr g-0.g.ml.svc";
    assert!(line.ends_with(flags), "{line}");
    let [.., rank, key] = &container["env"].as_array().unwrap()[..] else { panic!("{container}") };
    assert_eq!(rank["valueFrom"]["fieldRef"]["fieldPath"], "metadata.labels['apps.kubernetes.io/pod-index']");
    assert_eq!(json!([key["name"], key["valueFrom"]["secretKeyRef"]["name"]]), json!(["SHARDWRIGHT_GROUP_KEY", "g"]));
}

#[test]
fn a_group_asks_for_its_devices_and_keeps_to_one_domain() {
    let resources = json!({"vpc.amazonaws.com/efa": "4", "hugepages-2Mi": "5Gi"});
    let set = group(json!({"group": {"topologyKey": "rack", "resources": resources}}), Some("a"));
    let pod = &set["spec"]["template"]["spec"];
    for (list, (name, amount)) in ["requests", "limits"].into_iter().zip(resources.as_object().unwrap()) {
        assert_eq!(&pod["containers"][0]["resources"][list][name], amount);
    }
    assert_eq!(
        pod["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"],
        json!([{"labelSelector": {"matchLabels": {"shardwright.dev/group": "g"}}, "topologyKey": "rack"}])
    );
    assert_eq!(
        pod["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"][0]["preference"],
        json!({"matchExpressions": [{"key": "rack", "operator": "In", "values": ["a"]}]})
    );
}

#[test]
fn kueue_finds_the_queue_on_the_stateful_set_and_may_name_the_pod_group_itself() {
    let set = group(json!({"podLabels": {"kueue.x-k8s.io/queue-name": "team"}}), None);
    let pod = &set["spec"]["template"]["metadata"];
    assert_eq!([&set["metadata"], pod].map(|marks| &marks["labels"]["kueue.x-k8s.io/queue-name"]), ["team"; 2]);
    assert!(!pod.to_string().contains("pod-group"), "{pod}");
}

#[test]
fn a_groups_name_fits_its_labels_and_differs_by_model_revision_and_index() {
    let name = |end: &str, template, index| {
        let model = serde_json::from_value(json!({"name": "m".repeat(62) + end})).unwrap();
        GroupBuilder::name(&model, template, index)
    };
    let names = [name("a", "1", 999_999), name("b", "1", 999_999), name("a", "2", 999_999), name("a", "1", 0)];
    assert!(names.iter().all(|name| name.len() <= 52) && !names[1..].contains(&names[0]), "{names:?}");
}

#[test]
fn only_members_pass_a_groups_policy_and_others_reach_http_if_no_other_policy_decides_that() {
    let (model, set): (_, GroupSet) = (Default::default(), group_set("g"));
    let rules = |opens_http| {
        json!(GroupBuilder { model: &model, name: "g" }.network_policy(&set, opens_http))["spec"]["ingress"].take()
    };
    let members = json!({"from": [{"podSelector": {"matchLabels": {"shardwright.dev/group": "g"}}}]});
    assert_eq!([rules(false), rules(true)], [json!([members]), json!([members, {"ports": [{"port": "http"}]}])]);
}
