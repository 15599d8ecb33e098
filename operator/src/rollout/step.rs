//! The next step of a rollout or a scaling of groups. For pods the Deployment controller does this, by the same rules.

use std::cmp::Reverse;

use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use shardwright_crds::Rollout;

use super::Strategy;
use crate::pods::ModelPod;

#[derive(Debug, Default, PartialEq)]
pub struct Step<'a> {
    /// How many replicas to add.
    pub start: usize,
    pub stop: Vec<&'a ModelPod>,
}

impl Strategy {
    /// Takes `replicas` towards `wanted` of `template`. The spec's own `rollout` settings override the strategy.
    pub fn step<'a>(
        &self,
        asked: Option<&Rollout>,
        replicas: &'a [ModelPod],
        template: &PodTemplateSpec,
        wanted: i32,
    ) -> Step<'a> {
        let mut active = Vec::from_iter(replicas.iter().filter(|replica| replica.is_active()));
        // Those that have got least far go first.
        active.sort_by_key(|replica| (replica.is_ready(), replica.node.is_some(), Reverse(&replica.name)));
        let (mut current, outdated): (Vec<_>, Vec<_>) =
            active.into_iter().partition(|each| each.is_made_from(template));
        let wanted = wanted.max(0).unsigned_abs() as usize;
        let mut stop = Vec::from_iter(current.drain(..current.len().saturating_sub(wanted)));

        let ready = current.iter().filter(|replica| replica.is_ready()).count();
        let (surge, unavailable) = self.limits(asked, wanted, ready < current.len());
        let start = (wanted + surge).saturating_sub(current.len() + outdated.len()).min(wanted - current.len());
        let spare = (outdated.len() + ready).saturating_sub(wanted.saturating_sub(unavailable));
        stop.extend(outdated.into_iter().take(spare));
        Step { start, stop }
    }

    /// maxSurge and maxUnavailable, in replicas. As in a Deployment, the first is rounded up and the second down.
    fn limits(&self, asked: Option<&Rollout>, wanted: usize, is_starting: bool) -> (usize, usize) {
        let is_automatic = asked.is_none_or(|asked| asked.max_surge.is_none() && asked.max_unavailable.is_none());
        if is_automatic && matches!(self, Self::Keep | Self::OldFirstIfStuck(_)) {
            return (usize::from(!is_starting), 0);
        }
        let hundredths = |limit| match limit {
            Some(IntOrString::Int(count)) => count.max(0).unsigned_abs() as usize * 100,
            Some(IntOrString::String(share)) => {
                usize::from(share.trim_end_matches('%').parse().unwrap_or(0u8)) * wanted
            }
            None => 0,
        };
        let limits = self.rolling_update(asked, None);
        match (hundredths(limits.max_surge).div_ceil(100), hundredths(limits.max_unavailable) / 100) {
            (0, 0) => (0, 1),
            limits => limits,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::{Strategy, *};
    use crate::fixtures::{pod, seeded, spec};
    use crate::pods::{Stage, TemplateId};

    fn template() -> PodTemplateSpec {
        serde_json::from_value(json!({"metadata": {"annotations": {"shardwright.dev/template-digest": "new"}}}))
            .unwrap()
    }

    /// Its name is such as `old ready`, `new starting` or `new pending`, and may go on.
    fn replica(name: &str) -> ModelPod {
        let mut replica = ModelPod::from(&pod(name, "llama", if name.contains("pending") { "" } else { "n" }, 1));
        replica.template = TemplateId::of(&template()).filter(|_| name.starts_with("new")).unwrap_or_default();
        replica.stage = if name.contains("ready") { Stage::Ready } else { Stage::Starting };
        replica
    }

    #[test]
    fn each_strategy_starts_and_stops_what_it_says_and_the_least_advanced_go_first() {
        for (strategy, wanted, names, start, stop) in [
            (Strategy::NewFirst, 3, &[][..], 3, &[][..]),
            (Strategy::NewFirst, 1, &["new ready", "new pending", "new starting"], 0, &["new pending", "new starting"]),
            (Strategy::NewFirst, 2, &["old ready 1", "old ready 2"], 1, &[]),
            (Strategy::NewFirst, 1, &["old ready", "new starting"], 0, &[]),
            (Strategy::NewFirst, 2, &["old ready", "old starting", "new ready"], 0, &["old starting"]),
            (Strategy::NewFirst, 0, &["old ready", "new ready"], 0, &["new ready", "old ready"]),
            (Strategy::OldFirst(1), 2, &["old ready 1", "old ready 2", "new pending"], 0, &["old ready 2"]),
            (Strategy::Keep, 2, &["old ready", "new starting"], 0, &[]),
            (Strategy::Keep, 1, &["old starting"], 1, &[]),
        ] {
            let replicas = Vec::from_iter(names.iter().copied().map(replica));
            let step = strategy.step(None, &replicas, &template(), wanted);
            let stopped = Vec::from_iter(step.stop.iter().map(|each| each.name.as_str()));
            assert_eq!((step.start, &stopped[..]), (start, stop), "{strategy:?} {names:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_rollout_ends_within_its_limits(wanted in 1..9usize, surge in 0..=100usize, unavailable in 0..=100usize) {
            let rollout = json!({"maxSurge": format!("{surge}%"), "maxUnavailable": format!("{unavailable}%")});
            let spec = spec(json!({"rollout": rollout}));
            let most = wanted + (wanted * surge).div_ceil(100);
            let missing = (wanted * unavailable / 100).max((surge == 0).into());
            let mut replicas = Vec::from_iter((0..wanted).map(|index| replica(&format!("old ready {index}"))));
            for round in 0..4 * wanted {
                let step = Strategy::Keep.step(spec.rollout.as_ref(), &replicas, &template(), wanted as i32);
                let kept = replicas.iter().filter(|each| !step.stop.contains(each)).cloned();
                replicas = kept.chain((0..step.start).map(|index| replica(&format!("new {round} {index}")))).collect();
                prop_assert!(replicas.len() <= most);
                prop_assert!(replicas.iter().filter(|each| each.is_ready()).count() + missing >= wanted);
                replicas.iter_mut().filter(|each| !each.is_ready()).take(1).for_each(|each| each.stage = Stage::Ready);
            }
            prop_assert_eq!(replicas.len(), wanted);
            prop_assert!(replicas.iter().all(|each| each.is_ready() && each.is_made_from(&template())));
        }
    }
}
