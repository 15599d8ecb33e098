use k8s_openapi::api::core::v1::{Pod, ResourceQuota};
use serde_json::{Value, json};

use super::*;
use crate::claim::Claim;
use crate::fixtures::*;
use crate::groups::{self, GroupSet};
use crate::pods::TemplateId;

/// Asks about the rollout after an edit to `fields`, on the node `a`, and on `b` if there are two.
///
/// `pods` are such as `old ready a`, `new starting b`, `old leaving a` and `new pending`. Each holds one GPU.
fn ask<T>(access: Access, fields: Value, nodes: &[Value], pods: &[&str], question: fn(&RolloutState) -> T) -> T {
    let nodes: Vec<Value> = ["a", "b"].iter().zip(nodes).map(|(name, node)| named(name, node.clone())).collect();
    let spec = spec(fields);
    // A CPU model is planned without nodes, so that one which they are too small for gets a plan too.
    let plan = plan(LLAMA_8B, &spec, if spec.device == shardwright_crds::Device::Cpu { &[] } else { &nodes }).unwrap();
    let template = deployment(&spec, &plan).spec.unwrap().template;
    let make = |(index, words): (usize, &&str)| -> Pod {
        let words: Vec<&str> = words.split(' ').collect();
        let mut pod = json!(pod(&index.to_string(), "llama", words.get(2).unwrap_or(&""), 1));
        if words[0] == "new" {
            pod["metadata"]["annotations"] = json!(template.metadata)["annotations"].take();
        }
        match words[1] {
            "ready" => pod["status"]["conditions"] = json!([{"type": "Ready", "status": "True"}]),
            "leaving" => pod["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z".into(),
            _ => {}
        }
        serde_json::from_value(pod).unwrap()
    };
    let pods: Vec<Pod> = pods.iter().enumerate().map(make).collect();
    let (fleet, pods) = (&running(fleet(&nodes), &pods), &Vec::from_iter(pods.iter().map(ModelPod::from)));
    let claim = Claim { name: "models".to_owned(), access, nodes: None, capacity: None };
    let input = &PlanInput { claim: Some(&claim), ..plan_input(&spec) };
    question(&RolloutState { input, plan: &plan, template: &template, pods, fleet, is_over_quota: false })
}

fn strategy_with(access: Access, fields: Value, nodes: &[Value], pods: &[&str]) -> Strategy {
    ask(access, fields, nodes, pods, |state| state.strategy())
}

fn strategy(fields: Value, nodes: &[Value], pods: &[&str]) -> Strategy {
    strategy_with(Access::AnyNode, fields, nodes, pods)
}

#[test]
fn a_rollout_surges_only_onto_free_gpus() {
    assert_eq!(strategy(json!({}), &[a10g(2)], &["old ready a"]), Strategy::NewFirst);
    assert_eq!(strategy(json!({}), &[a10g(1)], &["old ready a", "new pending"]), Strategy::OldFirst(1));
    assert_eq!(
        strategy(json!({"shards": 2}), &[a10g(2), a10g(1)], &["old ready a", "new pending"]),
        Strategy::OldFirst(1)
    );
    let time_sliced = labelled(a10g(4), &[("sharing-strategy", "time-slicing")]);
    assert_eq!(strategy(json!({}), &[time_sliced], &["old ready a"]), Strategy::OldFirst(1));
}

#[test]
fn no_pod_is_stopped_before_the_scheduler_has_seen_a_new_one() {
    assert_eq!(strategy(json!({}), &[a10g(1)], &["old ready a"]), Strategy::NewFirst);
}

#[test]
fn the_forecast_says_whether_the_model_goes_down() {
    let (one, two) = (&["old ready a"][..], &["old ready a"; 2][..]);
    for (fields, gpus, pods, expected) in [
        (json!({}), 2, one, Forecast::NewFirst),
        (json!({}), 1, one, Forecast::Outage),
        (json!({"rollout": {"maxSurge": 1}}), 1, one, Forecast::Waits),
        (json!({"gpu": {"type": "H100"}}), 1, one, Forecast::Waits),
        (json!({"replicas": 2}), 2, two, Forecast::OldFirst),
        (json!({"replicas": 2, "shards": 2}), 2, two, Forecast::Outage),
        (json!({"replicas": 2, "rollout": {"maxUnavailable": "50%"}}), 4, two, Forecast::OldFirst),
        (json!({"replicas": 2, "rollout": {"maxUnavailable": "100%"}}), 4, two, Forecast::Outage),
    ] {
        let forecast = |state: &RolloutState| state.forecast(state.input.spec.rollout.as_ref());
        assert_eq!(ask(Access::AnyNode, fields.clone(), &[a10g(gpus)], pods, forecast), expected, "{fields}");
    }
}

#[test]
fn a_surge_that_has_taken_the_spare_gpu_stops_no_pod() {
    assert_eq!(strategy(json!({}), &[a10g(2)], &["old ready a", "new starting a"]), Strategy::Keep);
    let second_step = ["old leaving a", "old ready a", "new ready a", "new pending"];
    assert_eq!(strategy(json!({"replicas": 2}), &[a10g(3)], &second_step), Strategy::Keep);
    let second_edit = ["old ready a", "old starting a"];
    assert_eq!(strategy(json!({}), &[a10g(2)], &second_edit), Strategy::NewFirst);
}

#[test]
fn as_many_old_pods_go_as_one_new_pod_needs_and_none_in_vain() {
    let (wider, nodes) = (json!({"replicas": 3, "shards": 2}), [a10g(3), a10g(1)]);
    assert_eq!(strategy(wider.clone(), &nodes, &["old ready a", "old ready a", "new pending"]), Strategy::OldFirst(2));
    let nothing_to_gain = ["new ready a", "new ready a", "old ready b", "new pending"];
    assert_eq!(strategy(wider, &nodes, &nothing_to_gain), Strategy::NewFirst);
    assert_eq!(
        strategy(json!({"gpu": {"type": "H100"}}), &[a10g(1)], &["old ready a", "new pending"]),
        Strategy::NewFirst
    );
}

#[test]
fn an_old_pod_gives_way_for_other_resources_only_where_the_new_one_could_run() {
    let asking = |memory| {
        let fields = json!({"device": "cpu", "resources": {"requests": {"memory": memory}}});
        strategy(fields, &[a10g(1)], &["old ready a", "new pending"])
    };
    assert_eq!([asking("60Gi"), asking("1Ti")], [Strategy::OldFirstIfStuck(1), Strategy::NewFirst]);
}

#[test]
fn a_claim_limits_where_a_surge_can_go() {
    let nodes = |first| [a10g(first), a10g(1)];
    let with =
        |access, first| ask(access, json!({}), &nodes(first), &["old ready a"], |state| state.strategy_for_room());
    assert_eq!([with(Access::AnyNode, 1), with(Access::OneNode, 2)], [Strategy::NewFirst, Strategy::NewFirst]);
    assert_eq!([with(Access::OneNode, 1), with(Access::OnePod, 2)], [Strategy::OldFirst(1), Strategy::OldFirst(1)]);
}

#[test]
fn the_spec_overrides_the_strategy_and_never_leaves_both_at_zero() {
    let rolling_update = |rollout| {
        let rolling_update =
            json!(Strategy::OldFirst(3).rolling_update(spec(json!({"rollout": rollout})).rollout.as_ref(), None));
        json!([rolling_update["maxSurge"], rolling_update["maxUnavailable"]])
    };
    assert_eq!(rolling_update(json!({"drainSeconds": 1})), json!([0, 3]));
    assert_eq!(rolling_update(json!({"maxSurge": "50%"})), json!(["50%", 0]));
    assert_eq!(rolling_update(json!({"maxSurge": "0%"})), json!(["0%", 1]));
    assert_eq!(rolling_update(json!({"maxUnavailable": 0})), json!([1, 0]));
    assert_eq!(rolling_update(json!({"maxSurge": 2, "maxUnavailable": 2})), json!([2, 2]));
}

#[test]
fn a_quota_is_exhausted_only_if_the_new_pod_alone_would_fit_it() {
    let spec = spec(json!({"shards": 2}));
    let template = deployment(&spec, &plan(LLAMA_8B, &spec, &[a10g(4)]).unwrap()).spec.unwrap().template;
    let quota = |used: &str, hard: &str, scope: &str| {
        let spec = json!({"hard": {"requests.nvidia.com/gpu": hard}, "scopes": [scope]});
        let quota = json!({"metadata": {}, "spec": spec, "status": {"used": {"requests.nvidia.com/gpu": used}}});
        serde_json::from_value::<ResourceQuota>(quota).unwrap().into()
    };
    let is_exhausted = |used, hard, scope| quota::is_exhausted([&quota(used, hard, scope)], &template, 1, None);
    let cases = [("2", "4"), ("2", "3"), ("1", "1")];
    assert_eq!(cases.map(|(used, hard)| is_exhausted(used, hard, "NotTerminating")), [false, true, false]);
    assert!(!is_exhausted("2", "3", "Terminating"));

    // Room for three groups of two pods, and five pods exist.
    let of_group = |missing| quota::is_exhausted([&quota("10", "12", "NotTerminating")], &template, 2, missing);
    assert_eq!([None, Some(1)].map(of_group), [true, false]);
}

#[test]
fn a_group_surges_only_if_all_its_members_fit_and_an_old_one_makes_room_for_the_rest() {
    let spec = spec(json!({"maxNodes": 2}));
    let plan = plan(LLAMA_70B, &spec, &small_nodes(2)).unwrap();
    let template = &deployment(&spec, &plan).spec.unwrap().template;
    let sets = [group_set("old"), GroupSet { template: TemplateId::of(template).unwrap(), ..group_set("new") }];
    let strategy = |nodes, new: [&str; 2]| {
        let old = [member("old", 0, "n0"), member("old", 1, "n1")].map(ready);
        let members = [old, [member("new", 0, new[0]), member("new", 1, new[1])]].concat();
        let fleet = &running(fleet(&small_nodes(nodes)), &serde_json::from_value::<Vec<Pod>>(json!(members)).unwrap());
        let (input, pods) = (&plan_input(&spec), &groups::replicas(&sets, &model_pods(&members)));
        RolloutState { input, plan: &plan, template, pods, fleet, is_over_quota: false }.strategy()
    };
    assert_eq!([strategy(2, ["", ""]), strategy(3, ["n2", ""])], [Strategy::OldFirst(1), Strategy::OldFirst(1)]);
    assert_eq!([strategy(4, ["n2", ""]), strategy(4, ["n2", "n3"])], [Strategy::OldFirstIfStuck(1), Strategy::Keep]);
}
