//! The room that a model's pods need for its adapters. They keep what they have for as long as it is enough.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, PersistentVolumeClaimSpec};
use kube::{Api, Client};
use shardwright_crds::{InferenceModelSpec, Lora, Plan};
use shardwright_planner::{DEFAULT_MAX_LORA_RANK, DEFAULT_MAX_LORAS};

use crate::observe::Observed;
use crate::planning::spec_digest;

/// `spec.lora` as it is planned for: with its defaults, and with all claims to mount.
pub async fn room(spec: &InferenceModelSpec, observed: &Observed, client: &Client) -> kube::Result<Option<Lora>> {
    let plan = observed.status.plan.as_ref();
    let mounted = plan.iter().flat_map(|plan| &plan.lora).flat_map(|lora| &lora.claim_names);
    let (claims, mut mountable) =
        (Api::<PersistentVolumeClaim>::namespaced(client.clone(), observed.namespace()), BTreeSet::new());
    for name in BTreeSet::from_iter(adapter_claims(spec).chain(mounted)) {
        let claim = claims.get_opt(name).await?.filter(can_be_mounted);
        mountable.extend(claim.map(|_| name));
    }
    Ok(choose(spec, observed.replan(), plan, &mountable))
}

/// By the pods of a rollout, old and new at once.
fn can_be_mounted(claim: &PersistentVolumeClaim) -> bool {
    let is_for_one_pod =
        |spec: &PersistentVolumeClaimSpec| spec.access_modes.iter().flatten().any(|mode| mode == "ReadWriteOncePod");
    claim.metadata.deletion_timestamp.is_none()
        && claim.spec.as_ref().is_some_and(|spec| spec.volume_name.is_some() && !is_for_one_pod(spec))
}

fn adapter_claims(spec: &InferenceModelSpec) -> impl Iterator<Item = &String> {
    spec.adapters.iter().filter_map(|adapter| Some(&adapter.model.volume.as_ref()?.claim_name))
}

/// An adapter must not bring in a claim that is not `mountable`, with which no pod would start.
fn choose(
    spec: &InferenceModelSpec,
    replan: Option<&str>,
    plan: Option<&Plan>,
    mountable: &BTreeSet<&String>,
) -> Option<Lora> {
    let needed = spec.lora.clone().or_else(|| (!spec.adapters.is_empty()).then(Lora::default)).map(|asked| {
        let claims = asked.claim_names.iter().chain(adapter_claims(spec).filter(|name| mountable.contains(name)));
        // The model's own is mounted already.
        let claims = BTreeSet::from_iter(claims.filter(|name| spec.model.claim_name() != Some(name)).cloned());
        Lora {
            max_loras: asked.max_loras.or(Some(DEFAULT_MAX_LORAS)),
            max_lora_rank: asked.max_lora_rank.or(Some(DEFAULT_MAX_LORA_RANK)),
            claim_names: claims.into_iter().collect(),
        }
    });
    let is_enough = |kept: &&Lora| {
        let covers = |needed: &Lora| {
            (needed.max_loras, needed.max_lora_rank) == (kept.max_loras, kept.max_lora_rank)
                && needed.claim_names.iter().all(|name| kept.claim_names.contains(name))
        };
        needed.as_ref().is_none_or(covers) && kept.claim_names.iter().all(|name| mountable.contains(name))
    };
    // An edit that replaces the pods anyway frees what is no longer needed.
    let kept = plan.and_then(|plan| {
        let unedited = InferenceModelSpec { lora: plan.lora.clone(), ..spec.clone() };
        plan.lora.as_ref().filter(is_enough).filter(|_| spec_digest(&unedited, replan) == plan.spec_digest)
    });
    kept.cloned().or(needed)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{LLAMA_8B, a10g, plan, spec};

    fn on_claims(claims: &[&str]) -> Value {
        json!({"adapters": Value::from_iter(claims.iter().map(|claim| json!({"name": claim, "model": {"volume": {"claimName": claim}}})))})
    }

    /// Whether each of these specs in turn gets new pods. Of the claims, only `a` and `b` exist.
    fn replaces_pods(specs: &[Value]) -> Vec<bool> {
        let (mountable, mut current) = (["a", "b"].map(str::to_owned), None::<Plan>);
        let edits = specs.iter().map(|fields| {
            let mut spec = spec(fields.clone());
            spec.lora = choose(&spec, None, current.as_ref(), &mountable.iter().collect());
            let next = plan(LLAMA_8B, &spec, &[a10g(4)]).unwrap();
            current.replace(next.clone()).is_some_and(|before| before.spec_digest != next.spec_digest)
        });
        edits.skip(1).collect()
    }

    #[test]
    fn adapters_come_and_go_without_new_pods_once_there_is_room() {
        let on_hub = json!({"adapters": [{"name": "sql", "model": {"huggingFace": {"repo": "a/b"}}}]});
        let specs = [
            json!({}),
            on_hub.clone(),
            json!({}),
            on_hub.clone(),
            json!({"lora": {}}),
            json!({"lora": {"maxLoras": 4}}),
        ];
        assert_eq!(replaces_pods(&specs), [true, false, false, false, false]);
        assert_eq!(replaces_pods(&[json!({"lora": {}}), on_hub, json!({"lora": {"maxLoraRank": 8}})]), [false, true]);
    }

    #[test]
    fn only_a_claim_that_exists_and_is_not_mounted_needs_new_pods() {
        let specs = [&["a"][..], &["a", "missing"], &[], &["a"], &["a", "b"], &["b"]].map(on_claims);
        assert_eq!(replaces_pods(&specs), [false, false, false, true, false]);
        assert_eq!(replaces_pods(&[json!({"lora": {"claimNames": ["b", "a"]}}), on_claims(&["a", "b"])]), [false]);
    }

    #[test]
    fn room_is_given_up_with_another_edit_or_with_its_claim() {
        let (mut planned, claim) = (spec(on_claims(&["a"])), "a".to_owned());
        planned.lora = choose(&planned, None, None, &[&claim].into());
        let plan = plan(LLAMA_8B, &planned, &[a10g(4)]).unwrap();
        let after = |fields, mountable| choose(&spec(fields), None, Some(&plan), &mountable);
        assert_eq!(after(json!({}), [&claim].into()).unwrap().claim_names, ["a"]);
        assert_eq!([after(json!({"shards": 2}), [&claim].into()), after(json!({}), [].into())], [None, None]);
    }
}
