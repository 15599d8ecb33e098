use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{fleet, group_set, member, model_pods, pod, ready, seeded, small_nodes};
use crate::index::Index;
use crate::reason::Reason;

fn replica(state: SetState, members: &[Value]) -> Option<ModelPod> {
    replicas(&[GroupSet { state, ..group_set("g") }], &model_pods(members)).pop()
}

fn leaving(mut pod: Value) -> Value {
    pod["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z".into();
    pod
}

fn exited(mut pod: Value, code: i32, report: Value) -> Value {
    let last = json!({"terminated": {"exitCode": code, "message": report.to_string()}});
    pod["status"]["containerStatuses"] = json!([{"name": "runtime", "state": {"running": {}}, "lastState": last}]);
    pod
}

#[test]
fn a_group_is_one_replica_that_is_ready_and_has_a_node_only_if_all_members_do() {
    let [leader, worker] = [member("g", 0, "n0"), member("g", 1, "n1")].map(ready);
    let seen = |members: &[Value]| replica(SetState::Running, members).map(|group| (group.stage, group.node.is_some()));
    assert_eq!(seen(&[leader.clone(), worker.clone()]), Some((Stage::Ready, true)));
    assert_eq!(seen(&[leader.clone(), leaving(worker)]), Some((Stage::Starting, true)));
    assert_eq!(seen(&[leader.clone(), member("g", 1, "")]), Some((Stage::Starting, false)));
    assert_eq!(seen(&[leader.clone(), ready(member("other", 1, "n1"))]), Some((Stage::Starting, false)));

    assert_eq!(replica(SetState::Stopped, &[leader]).unwrap().stage, Stage::Terminating);
    assert_eq!(replica(SetState::Stopped, &[]), None);
    let released = replica(SetState::Released("why".to_owned()), &[]).unwrap();
    assert!(released.is_active() && released.unschedulable.as_deref() == Some("why"));
}

#[test]
fn the_member_at_fault_is_named_with_its_node_and_not_those_that_followed_it() {
    let [leader, worker] = [member("g", 0, "n0"), member("g", 1, "n1")];
    let fault = |members: &[Value]| replica(SetState::Running, members).unwrap().failure;
    let blaming = |pod: &Value, rank: u32| {
        exited(pod.clone(), 1, json!({"cause": "failed", "message": "lost", "nodeRank": rank}))
    };
    let own = |pod: &Value| exited(pod.clone(), 1, json!({"cause": "failed", "message": "wrong result"}));

    for (members, expected) in [
        (
            [blaming(&leader, 1), own(&worker)],
            "Member 1 (pod g-1), on node n1, is at fault. Pod g-1 exited with code 1: wrong result",
        ),
        (
            [blaming(&leader, 1), worker.clone()],
            "Member 1 (pod g-1), on node n1, is at fault. Pod g-0 exited with code 1: lost",
        ),
        ([blaming(&leader, 1), blaming(&worker, 0)], "Member 1 (pod g-1), on node n1, is at fault. Pod g-0"),
        ([own(&leader), blaming(&worker, 0)], "Member 0 (pod g-0), on node n0, is at fault. Pod g-0"),
        ([leader.clone(), blaming(&worker, 1)], "Member 1 (pod g-1), on node n1, is at fault. Pod g-1"),
        ([blaming(&leader, 7), worker.clone()], "Member 7 (pod g-7) is at fault."),
    ] {
        let cause = fault(&members).unwrap();
        assert!(cause.reason == Reason::RuntimeFailed && cause.message.starts_with(expected), "{cause}");
    }
    assert_eq!(fault(&[exited(leader.clone(), 0, json!("")), worker]), None, "a drain is no failure");
    assert_eq!(fault(&[blaming(&leader, 1), member("g", 1, "")]), None, "the wait for a node is the news");
}

#[test]
fn a_member_is_lost_when_its_node_is_unreachable_or_gone_or_its_deletion_is_overdue() {
    let (set, end) = (group_set("g"), "2030-01-01T00:00:00Z".parse::<Timestamp>().unwrap());
    let until_lost = |nodes: &[Value], worker: Value, now: Timestamp| {
        Group::of(&set, &model_pods(&[member("g", 0, "n0"), worker])).time_until_lost(&fleet(nodes), now)
    };
    let (worker, mut nodes) = (member("g", 1, "n1"), small_nodes(2));
    assert_eq!(until_lost(&nodes, leaving(worker.clone()), end), Some(DELETION_SLACK));
    assert_eq!(until_lost(&nodes, leaving(worker.clone()), end + DELETION_SLACK * 2), Some(Duration::ZERO));
    assert_eq!(until_lost(&nodes[..1], leaving(worker.clone()), end), Some(Duration::ZERO));
    nodes[1]["spec"]["taints"] = json!([{"key": UNREACHABLE, "effect": "NoExecute"}]);
    assert_eq!(until_lost(&nodes, leaving(worker.clone()), end), Some(Duration::ZERO));
    assert_eq!(until_lost(&nodes, worker, end), None, "the pod's tolerations say how long to wait for the node");
}

#[test]
fn the_service_never_selects_a_worker_and_follows_the_side_with_more_ready_replicas() {
    let choose = |wants_groups, singles: usize, groups: &[&str]| {
        let mut single = ready(json!(pod("p", "llama", "n0", 1)));
        single["metadata"]["labels"]["pod-template-hash"] = "abc".into();
        let members = groups.iter().flat_map(|group| [0, 1].map(|rank| ready(member(group, rank, "n0"))));
        let pods = model_pods(&Vec::from_iter(members.chain(vec![single; singles])));
        Backends::choose(wants_groups, &replicas(&Vec::from_iter(groups.iter().copied().map(group_set)), &pods))
    };
    let singles = Backends::Singles("abc".to_owned());
    assert_eq!([choose(false, 0, &[]), choose(false, 2, &[])], [Backends::All, Backends::All]);
    assert_eq!(
        [choose(true, 1, &[]), choose(true, 2, &["a"]), choose(false, 1, &["a"])],
        [&singles; 3].map(Clone::clone)
    );
    for backends in
        [choose(true, 0, &[]), choose(true, 1, &["a"]), choose(false, 0, &["a"]), choose(false, 1, &["a", "b"])]
    {
        assert_eq!(backends, Backends::Leaders);
    }
}

#[test]
fn only_a_policy_that_limits_ingress_to_the_leader_covers_a_group() {
    let set =
        GroupSet { pod_labels: [("shardwright.dev/model".to_owned(), "llama".to_owned())].into(), ..group_set("g") };
    let covers = |selector: Value, kind: &str| {
        let policy = json!({"metadata": {}, "spec": {"podSelector": selector, "policyTypes": [kind]}});
        IngressPolicy::of(serde_json::from_value(policy).unwrap()).is_some_and(|policy| policy.covers(&set))
    };
    assert!(covers(json!({}), "Ingress") && !covers(json!({}), "Egress"));
    assert!(covers(json!({"matchExpressions": [{"key": "shardwright.dev/model", "operator": "Exists"}]}), "Ingress"));
    assert!(covers(json!({"matchLabels": {"apps.kubernetes.io/pod-index": "0"}}), "Ingress"));
    assert!(!covers(json!({"matchLabels": {"app": "database"}}), "Ingress"));
}

#[test]
fn a_group_is_behind_only_an_older_one_that_waits_for_the_same_gpus() {
    let young = GroupSet { created: Timestamp::from_second(2).ok(), ..group_set("young") };
    let is_behind = |second, pool: Option<&str>, [first, node]: [&str; 2]| {
        let other =
            GroupSet { created: Timestamp::from_second(second).ok(), pool: pool.map(str::to_owned), ..group_set("g") };
        let (mut sets, mut pods) = (Index::default(), Index::default());
        sets.set("g", Some(("other/model".to_owned(), other)));
        sets.set("young", Some(("ml/llama".to_owned(), young.clone())));
        for pod in model_pods(&[member("g", 0, first), member("g", 1, node)]) {
            pods.set(&pod.name.clone(), Some(("other/model".to_owned(), pod)));
        }
        release::is_behind(&young, &sets, &pods)
    };
    let half = ["n0", ""];
    assert!(is_behind(1, None, half) && is_behind(2, None, half));
    assert!(!is_behind(3, None, half) && !is_behind(1, Some("H100"), half));
    assert!(!is_behind(1, None, ["n0", "n1"]) && !is_behind(1, None, ["", ""]));
}

#[test]
fn a_group_is_not_released_while_its_last_member_preempts() {
    let (set, mut worker) = (group_set("g"), member("g", 1, ""));
    let is_partial =
        |worker: &Value| Group::of(&set, &model_pods(&[member("g", 0, "n0"), worker.clone()])).is_partly_scheduled();
    assert!(is_partial(&worker));
    worker["status"]["nominatedNodeName"] = "n1".into();
    assert!(!is_partial(&worker));
}

/// A group in a cluster of like nodes. Times are in seconds.
struct Simulated {
    size: u32,
    held: u32,
    is_released: bool,
    since: u64,
}

proptest! {
    #![proptest_config(seeded())]

    /// The scheduler gives each free node to any pending pod. Groups are listed from the oldest.
    #[test]
    fn however_pods_are_placed_a_group_that_fits_the_cluster_gets_all_its_nodes(
        nodes in 2..9u32,
        may_get_nodes in any::<bool>(),
        sizes in prop::collection::vec(2..9u32, 2..7),
        choices in prop::collection::vec(any::<usize>(), 64),
    ) {
        let group = |size: u32| Simulated { size: size.min(nodes), held: 0, is_released: false, since: 0 };
        let mut groups = Vec::from_iter(sizes.into_iter().map(group));
        let (mut free, mut choices) = (nodes, choices.into_iter().cycle());
        let has_won = (0..120).any(|now| {
            while free > 0 {
                let pending = groups.iter_mut().filter(|each| !each.is_released && each.held < each.size);
                let mut pending = Vec::from_iter(pending);
                let Some(chosen) = choices.next().and_then(|choice| choice.checked_rem(pending.len())) else { break };
                if pending[chosen].held == 0 {
                    pending[chosen].since = now;
                }
                (pending[chosen].held, free) = (pending[chosen].held + 1, free - 1);
            }
            let (mut is_behind, was_free) = (false, free);
            for group in groups.iter_mut().filter(|each| each.held < each.size) {
                let waited = Duration::from_secs(now - group.since);
                let outlook = release::Outlook { is_behind, may_get_nodes, fits: Some(was_free >= group.size) };
                if group.is_released {
                    group.is_released = waited < outlook.pause();
                } else if group.held > 0 && waited >= outlook.patience() {
                    free += group.held;
                    (group.held, group.is_released, group.since) = (0, true, now);
                }
                is_behind |= group.held > 0;
            }
            groups.iter().any(|each| each.held == each.size)
        });
        prop_assert!(has_won);
    }
}
