//! What makes a pod a member of a group. A revision's template has what all groups share, and each adds its name.

use k8s_openapi::api::core::v1::{PodAffinityTerm, PodSpec, PodTemplateSpec, PreferredSchedulingTerm};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use shardwright_crds::SecretKey;

use super::Builder;
use crate::env;
use crate::fleet::{requirement, term};
use crate::names::{GROUP_LABEL, MASTER_PORT, POD_INDEX_LABEL};

const RANK_VARIABLE: &str = "SHARDWRIGHT_POD_INDEX";
const KEY_VARIABLE: &str = "SHARDWRIGHT_GROUP_KEY";
/// The entry of the group's Secret.
pub(super) const KEY: &str = "key";
/// A frozen member cannot drain, and its whole group is down until it has been killed.
const FROZEN_GRACE_SECONDS: i64 = 10;
/// The most that a preference may weigh.
const TOWARDS_DOMAIN: i32 = 100;

impl Builder<'_> {
    pub(super) fn make_member(&self, pod: &mut PodSpec) {
        for container in &mut pod.containers {
            let flags = [
                ("--nnodes", self.plan.pods_per_replica().to_string()),
                ("--node-rank", format!("$({RANK_VARIABLE})")),
                ("--master-port", MASTER_PORT.to_string()),
            ];
            let arguments = flags.into_iter().flat_map(|(flag, value)| [flag.to_owned(), value]);
            container.args.get_or_insert_default().extend(arguments);
            let variables = container.env.get_or_insert_default();
            variables.retain(|variable| variable.name != RANK_VARIABLE);
            variables.push(env::from_label(RANK_VARIABLE, POD_INDEX_LABEL));
            if let Some(probe) = &mut container.liveness_probe {
                probe.termination_grace_period_seconds = Some(FROZEN_GRACE_SECONDS);
            }
        }
        if let Some(topology_key) = self.spec.group.as_ref().and_then(|group| group.topology_key.clone()) {
            // The first member may go anywhere, since a term that matches only the pod itself is no obstacle.
            let together = PodAffinityTerm { label_selector: Some(selector("")), topology_key, ..Default::default() };
            let pods = pod.affinity.get_or_insert_default().pod_affinity.get_or_insert_default();
            pods.required_during_scheduling_ignored_during_execution.get_or_insert_default().push(together);
        }
    }
}

/// Makes `pod`, of a revision's template, a member of `group`. `domain` is the value of the topology key to prefer.
pub(super) fn join(pod: &mut PodSpec, group: &str, namespace: &str, domain: Option<&str>) {
    for container in &mut pod.containers {
        let leader = format!("{group}-0.{group}.{namespace}.svc");
        container.args.get_or_insert_default().extend(["--master-addr".to_owned(), leader]);
        // As with any other variable, the spec's `env` replaces ours.
        let variables = container.env.get_or_insert_default();
        if variables.iter().all(|variable| variable.name != KEY_VARIABLE) {
            let secret = SecretKey { name: group.to_owned(), key: KEY.to_owned(), optional: false };
            variables.push(env::from_secret(KEY_VARIABLE, &secret));
        }
    }
    let Some(affinity) = &mut pod.affinity else { return };
    let terms =
        affinity.pod_affinity.iter_mut().flat_map(|pods| &mut pods.required_during_scheduling_ignored_during_execution);
    let Some(together) = terms.flatten().find(|term| is_of_group(term)) else { return };
    together.label_selector = Some(selector(group));
    // The scheduler sees one pod at a time, and could put the first where the others do not fit.
    if let Some(domain) = domain {
        let preference = term(vec![requirement::equal(&together.topology_key, Some(domain))]);
        let nodes = affinity.node_affinity.get_or_insert_default();
        let preferred = nodes.preferred_during_scheduling_ignored_during_execution.get_or_insert_default();
        preferred.push(PreferredSchedulingTerm { weight: TOWARDS_DOMAIN, preference });
    }
}

/// The `group.topologyKey` that a revision's template was built with.
pub fn topology_key(template: &PodTemplateSpec) -> Option<String> {
    let pods = template.spec.as_ref()?.affinity.as_ref()?.pod_affinity.as_ref()?;
    let mut terms = pods.required_during_scheduling_ignored_during_execution.iter().flatten();
    terms.find(|term| is_of_group(term)).map(|term| term.topology_key.clone())
}

pub(super) fn selector(group: &str) -> LabelSelector {
    LabelSelector { match_labels: Some([(GROUP_LABEL.to_owned(), group.to_owned())].into()), match_expressions: None }
}

fn is_of_group(term: &PodAffinityTerm) -> bool {
    term.label_selector == Some(selector(""))
}
