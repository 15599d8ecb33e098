//! What applying a manifest would change: the fields, the plan, and whether pods restart and the model goes down.

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::Deployment;
use kube::{Api, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};
use shardwright_crds::{InferenceModelSpec, InspectedSource, Plan, REPLAN_ANNOTATION};

use super::Question;
use crate::build::Builder;
use crate::history::{History, pods_digest, template_of};
use crate::planning::PlanInput;
use crate::pods::ModelPod;
use crate::references;
use crate::rollout::{Forecast, RolloutState, quota};

/// The fields of a plan that its users would notice.
const NOTABLE: [&str; 11] = [
    "runtimeImage",
    "commit",
    "task",
    "gpuProduct",
    "shards",
    "nodes",
    "maxContextTokens",
    "maxBatchSequences",
    "kvCacheTokens",
    "lora",
    "speculation",
];
const MAX_VALUE_CHARS: usize = 100;

impl Question<'_> {
    /// A paragraph to follow the verdict. It is empty for a new model that lacks nothing.
    pub(super) async fn changes(&self, input: &PlanInput<'_>, source: &InspectedSource) -> String {
        let (observed, spec_digest) = (self.observed, input.spec_digest());
        let deployments = Api::<Deployment>::namespaced(self.client.clone(), observed.namespace());
        let deployment = match self.live {
            Some(live) => deployments.get_opt(&live.name_any()).await.ok().flatten(),
            None => None,
        };
        let mut history = History::of(&observed.status, deployment.as_ref(), false);
        let current = observed.status.plan.as_ref();
        let unedited = current.filter(|plan| plan.spec_digest == spec_digest);

        let running = history.running.as_ref().and_then(template_of).and_then(|template| template.spec);
        let checked = match unedited {
            None => references::check(input.spec, running.as_ref(), self.client, observed.namespace()).await,
            Some(_) => Ok(()),
        };
        let missing = checked.err().map(|unplanned| unplanned.cause).filter(|cause| !cause.reason.is_undecided());
        let mut lines = self.edited_fields();
        let plan = {
            let replicas = observed.replicas();
            let (fleet, pods) = (&self.watch.cache().fleet, Vec::from_iter(&replicas));
            let pods = if unedited.is_some() { &pods[..] } else { &[] };
            let kept = input.plan_for_spec().filter(|plan| input.can_keep(plan, fleet, pods));
            kept.cloned().or_else(|| input.plan(source, fleet).ok())
        };
        match (current, history.rolled_back(&spec_digest, input.spec.rollout.as_ref()), plan) {
            (None, ..) => {}
            (_, Some(rolled_back), _) => lines.push(format!("No pod would restart. {}", rolled_back.message)),
            (_, _, None) => lines.push("No pod would restart: the current plan would stay.".to_owned()),
            (Some(current), _, Some(plan)) if pods_digest(current) == pods_digest(&plan) => {
                lines.push("No pod would restart.".to_owned());
            }
            (Some(current), _, Some(plan)) => {
                differences("plan", &notable(current), &notable(&plan), &mut lines);
                lines.push(self.forecast(input, &plan, &history).to_owned());
            }
        }
        lines
            .extend(missing.map(|cause| format!("No pod would start or stop until this is mended: {}", cause.message)));
        if lines.is_empty() { String::new() } else { format!("\nIf applied:\n  {}\n", lines.join("\n  ")) }
    }

    fn edited_fields(&self) -> Vec<String> {
        let (Some(live), Ok(spec), mut lines) = (self.live, &self.observed.spec, Vec::new()) else { return Vec::new() };
        // Through the type, so that both sides have the same defaults.
        let before =
            InferenceModelSpec::deserialize(&live.data["spec"]).map_or(live.data["spec"].clone(), |spec| json!(spec));
        differences("spec", &before, &json!(spec), &mut lines);
        let replans = [json!(live.annotations().get(REPLAN_ANNOTATION)), json!(self.observed.replan())];
        differences(REPLAN_ANNOTATION, &replans[0], &replans[1], &mut lines);
        lines
    }

    fn forecast(&self, input: &PlanInput<'_>, plan: &Plan, history: &History) -> &'static str {
        let (PlanInput { spec, source, .. }, claim, pods) =
            (*input, input.strictest_claim(), &self.observed.replicas());
        if spec.replicas == 0 {
            return "No pod would run, since replicas is 0.";
        }
        if !pods.iter().any(ModelPod::is_ready) {
            return "The pods would be replaced. None of them serves now.";
        }
        let (model, settings) = (&self.observed.metadata, self.settings);
        let builder = Builder { model, spec, source, plan, claim, settings, live: None };
        let template = &builder.pod_template(&builder.revision(history));
        let fleet = &self.watch.cache().fleet;
        let is_over_quota =
            quota::is_exhausted(fleet.quotas(self.observed.namespace()), template, plan.pods_per_replica(), None);
        match (RolloutState { input, plan, template, pods, fleet, is_over_quota }).forecast(spec.rollout.as_ref()) {
            Forecast::NewFirst => {
                "The pods would restart, each new one first. The model stays up, if a node has the CPU and memory for one more."
            }
            Forecast::Waits => "The pods would restart once there is room for a new one. The model stays up meanwhile.",
            Forecast::OldFirst => {
                "The pods would restart, each old one first. The model stays up, with fewer replicas."
            }
            Forecast::Outage => {
                "The pods would restart, the old ones first. The model goes down until a new one is warm."
            }
        }
    }
}

fn notable(plan: &Plan) -> Value {
    let mut plan = plan.clone();
    plan.speculation.iter_mut().for_each(|planned| planned.draft_revision_digest = None);
    Value::from_iter(NOTABLE.map(|field| (field, json!(plan)[field].clone())))
}

/// Adds a line for each value that differs.
fn differences(path: &str, before: &Value, after: &Value, lines: &mut Vec<String>) {
    let fields =
        |value: &'_ Value| value.as_object().into_iter().flat_map(|map| map.keys().cloned()).collect::<Vec<_>>();
    let names = BTreeSet::from_iter([fields(before), fields(after)].concat());
    for name in &names {
        differences(&format!("{path}.{name}"), &before[name], &after[name], lines);
    }
    let shown = |value: &Value| match value.to_string() {
        _ if value.is_null() => "unset".to_owned(),
        text if text.chars().count() > MAX_VALUE_CHARS => format!("{text:.MAX_VALUE_CHARS$}…"),
        text => text,
    };
    if names.is_empty() && before != after {
        lines.push(format!("{path}: {} → {}", shown(before), shown(after)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_changed_value_gets_a_line_with_its_path() {
        let (before, mut lines) = (json!({"same": 1, "gone": 2, "gpu": {"type": "L4"}}), Vec::new());
        differences(
            "spec",
            &before,
            &json!({"same": 1, "gpu": {"type": "H100"}, "batch": {"maxTokens": 8}}),
            &mut lines,
        );
        assert_eq!(
            lines,
            ["spec.batch.maxTokens: unset → 8", "spec.gone: 2 → unset", r#"spec.gpu.type: "L4" → "H100""#]
        );
    }
}
