//! One InferenceModel and what it owns, at the start of a reconcile. The resource comes from the API server and not
//! from a cache, so that no decision rests on a stale plan.

mod stored_status;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{PodTemplateSpec, Service};
use kube::api::{ApiResource, DynamicObject, ObjectMeta};
use kube::{Api, Client};
use serde::Deserialize;
use shardwright_crds::{
    InferenceModel, InferenceModelSpec, InferenceModelStatus, InspectedSource, Measurement, Plan, REPLAN_ANNOTATION,
    Revision,
};

use crate::claim::{Access, Claim};
use crate::digest::OPERATOR_DIGEST;
use crate::groups::{self, GroupSet};
use crate::history::{self, pods_digest, template_of};
use crate::owned::{belongs_to, replica_failure};
use crate::planning::PlanInput;
use crate::pods::{ContainerRun, ModelPod};
use crate::reason::Unplanned;
use crate::settings::Settings;
use crate::source::{self, Source};
use crate::watch::{Cache, key};
pub use stored_status::Unreadable;

pub struct Observed {
    /// `NAMESPACE/NAME`.
    pub key: String,
    pub metadata: ObjectMeta,
    /// An error if the installed schema admitted what this operator cannot read.
    pub spec: Result<InferenceModelSpec, String>,
    /// Without the fields that are `unreadable`.
    pub status: InferenceModelStatus,
    pub unreadable: Unreadable,
    /// The Deployment of the model's name, if the model owns it.
    pub deployment: Option<Deployment>,
    pub has_service: bool,
    /// Sorted by name.
    pub pods: Vec<ModelPod>,
    pub group_sets: Vec<GroupSet>,
    /// The revision and the number of groups, if the model spans nodes. They then count, and not the Deployment's.
    pub desired_groups: Option<(Revision, i32)>,
    /// Why a StatefulSet cannot make a pod. Only its Events say, so this is looked up later.
    pub group_refusal: Option<String>,
}

/// What has been found out about a model, and is kept in its status for later plans. A replan forgets it.
#[derive(Clone, Default)]
pub struct ModelFacts {
    pub source: Option<InspectedSource>,
    pub draft_source: Option<InspectedSource>,
    pub measurements: Vec<Measurement>,
    pub legacy_runtime_image: Option<String>,
}

/// The claims that a spec's sources name.
#[derive(Default)]
pub struct Claims {
    pub model: Option<Claim>,
    pub draft: Option<Claim>,
}

impl Claims {
    pub async fn get(spec: &InferenceModelSpec, client: &Client, namespace: &str) -> Result<Self, Unplanned> {
        let get = |claim| Claim::get(claim, spec.most_replicas(), client, namespace);
        let model = get(source::of(&spec.model)?.claim()).await?;
        let draft = get(source::draft_of(spec).and_then(|draft| draft.source.claim())).await;
        Ok(Self { model, draft: draft.map_err(|unplanned| unplanned.map_cause(source::about_draft))? })
    }
}

pub fn models(client: &Client, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(client.clone(), namespace, &ApiResource::erase::<InferenceModel>(&()))
}

/// Of one namespace, or of all.
pub fn all_models(client: &Client, namespace: Option<&str>) -> Api<DynamicObject> {
    let everywhere = || Api::all_with(client.clone(), &ApiResource::erase::<InferenceModel>(&()));
    namespace.map_or_else(everywhere, |namespace| models(client, namespace))
}

impl Observed {
    pub fn new(model: DynamicObject, cache: &Cache) -> Self {
        let key = key(&model);
        let DynamicObject { metadata, data, .. } = model;
        let (status, unreadable) = stored_status::read(&data["status"]);
        let mut observed = Self {
            desired_groups: history::of_groups(&status).zip(status.desired_groups.as_ref().map(|each| each.replicas)),
            spec: InferenceModelSpec::deserialize(&data["spec"]).map_err(|error| error.to_string()),
            status,
            unreadable,
            deployment: cache.owned(&key).filter(|deployment| belongs_to(deployment, &metadata)),
            has_service: cache.owned::<Service>(&key).is_some_and(|service| belongs_to(&service, &metadata)),
            pods: Vec::new(),
            group_sets: Vec::new(),
            group_refusal: None,
            metadata,
            key,
        };
        observed.read_pods(cache);
        observed
    }

    pub fn read_pods(&mut self, cache: &Cache) {
        self.pods = cache.pods.group(&self.key).cloned().collect();
        let is_ours = |set: &&GroupSet| set.owner == self.metadata.uid;
        self.group_sets = cache.group_sets.group(&self.key).filter(is_ours).cloned().collect();
    }

    /// The Deployment's pods, and each group as one pod.
    pub fn replicas(&self) -> Vec<ModelPod> {
        groups::replicas(&self.group_sets, &self.pods)
    }

    /// The ready pods that take requests, which a group's workers do not.
    pub fn serving(&self) -> impl Iterator<Item = &ContainerRun> {
        let serves = |pod: &&ModelPod| pod.is_ready() && pod.member().is_none_or(|member| member.rank == 0);
        self.pods.iter().filter(serves).filter_map(|pod| pod.process.as_ref())
    }

    /// The template that the replicas should have, and how many there should be.
    pub fn desired(&self) -> Option<(PodTemplateSpec, i32)> {
        if let Some((revision, replicas)) = &self.desired_groups {
            return Some((template_of(revision)?, *replicas));
        }
        let spec = self.deployment.as_ref()?.spec.as_ref()?;
        Some((spec.template.clone(), spec.replicas.unwrap_or(1)))
    }

    /// Whether that template was built for `plan`.
    pub fn has_applied(&self, plan: &Plan) -> bool {
        match &self.desired_groups {
            Some((revision, _)) => pods_digest(&revision.plan) == pods_digest(plan),
            None => history::recorded(plan, self.deployment.as_ref()).is_some(),
        }
    }

    /// Why a pod cannot be made, as under a quota or an admission policy.
    pub fn refusal(&self) -> Option<&str> {
        match &self.desired_groups {
            Some(_) => self.group_refusal.as_deref(),
            None => self.deployment.as_ref().and_then(replica_failure),
        }
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    /// What a new plan must carry on from: its commit, image and pool.
    pub fn current_plan(&self) -> Option<&Plan> {
        self.status.plan.as_ref().or(self.unreadable.rest_of_plan.as_deref())
    }

    pub fn replan(&self) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(REPLAN_ANNOTATION).map(String::as_str)
    }
}

impl ModelFacts {
    pub fn of(observed: &Observed) -> Self {
        let status = &observed.status;
        let has_draft = observed.spec.as_ref().is_ok_and(|spec| source::draft_of(spec).is_some());
        match status.observed_replan.as_deref() == observed.replan() {
            true => Self {
                source: status.source.clone(),
                draft_source: status.draft_source.clone().filter(|_| has_draft),
                measurements: status.measurements.clone(),
                legacy_runtime_image: status.legacy_runtime_image.clone(),
            },
            false => Self::default(),
        }
    }

    /// What was last read of the source, unless the spec names another, or another operator chose the fields.
    pub fn known_source(&self, input: &PlanInput) -> Option<&InspectedSource> {
        let known = self.source.as_ref().filter(|known| known.digest == input.source_digest());
        known.filter(|known| can_reuse(known, input.claim, input))
    }

    /// The same for the draft model.
    pub fn known_draft(&self, input: &PlanInput) -> Option<&InspectedSource> {
        let known = input.inspected_draft().and(self.draft_source.as_ref());
        known.filter(|known| can_reuse(known, input.draft_claim, input))
    }

    pub fn plan_input<'a>(
        &'a self,
        observed: &'a Observed,
        spec: &'a InferenceModelSpec,
        source: &'a dyn Source,
        claims: &'a Claims,
        settings: &'a Settings,
    ) -> PlanInput<'a> {
        PlanInput {
            key: &observed.key,
            spec,
            source,
            replan: observed.replan(),
            claim: claims.model.as_ref(),
            draft_claim: claims.draft.as_ref(),
            draft_source: self.draft_source.as_ref(),
            current_plan: observed.current_plan(),
            ready_revisions: &observed.status.ready_revisions,
            measurements: &self.measurements,
            default_image: &settings.runtime_image,
            architectures: &settings.image_architectures,
            legacy_image: self.legacy_runtime_image.as_deref(),
        }
    }
}

fn can_reuse(known: &InspectedSource, claim: Option<&Claim>, input: &PlanInput) -> bool {
    // While a pod has a ReadWriteOncePod claim, no Job could read it again.
    let is_held = claim.is_some_and(|claim| claim.access == Access::OnePod) && input.current_plan.is_some();
    is_held || known.operator_digest == *OPERATOR_DIGEST
}
