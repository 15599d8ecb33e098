//! The Deployment, and the record that keeps its pod template the same for as long as its plan is.

use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use kube::ResourceExt;

use super::{Builder, owned_metadata};
use crate::digest::{digest, to_json};
use crate::names::RESTARTED_AT;
use crate::rollout::Strategy;

/// Kubernetes reads this as no deadline. A download may take hours, and the runtime exits by itself if it stalls.
const NO_DEADLINE: i32 = i32::MAX;

/// Annotations that record the pod template as it was first built, and for which plan. A newer operator, or one with
/// other settings, might build a different template for the same plan, and that would restart the pods.
const BUILT_TEMPLATE: &str = "shardwright.dev/built-template";
const BUILT_FOR: &str = "shardwright.dev/built-for";

impl Builder<'_> {
    pub fn deployment(&self, replicas: i32, rolling_update: RollingUpdateDeployment) -> Deployment {
        let mut metadata = owned_metadata(self.model, self.name());
        let record = [(BUILT_FOR, self.plan_digest()), (BUILT_TEMPLATE, to_json(&self.built_template()))];
        metadata.annotations = Some(record.map(|(key, value)| (key.to_owned(), value)).into());
        let strategy =
            DeploymentStrategy { type_: Some("RollingUpdate".to_owned()), rolling_update: Some(rolling_update) };
        let spec = DeploymentSpec {
            replicas: Some(replicas),
            selector: self.selector(),
            strategy: Some(strategy),
            progress_deadline_seconds: Some(NO_DEADLINE),
            template: self.pod_template(),
            ..Default::default()
        };
        Deployment { metadata, spec: Some(spec), status: None }
    }

    /// Built from the live Deployment's record alone, because the spec may have been edited since the plan was made.
    pub fn repaired_deployment(&self, replicas: Option<i32>) -> Option<Deployment> {
        let live = self.recorded_template().and(self.live)?;
        let replicas = replicas.or(live.spec.as_ref()?.replicas)?;
        Some(self.deployment(replicas, Strategy::Keep.rolling_update(None, self.live)))
    }

    pub fn pod_template(&self) -> PodTemplateSpec {
        let mut template = self.built_template();
        if let Some(time) = self.restarted_at() {
            let annotations = template.metadata.get_or_insert_default().annotations.get_or_insert_default();
            annotations.entry(RESTARTED_AT.to_owned()).or_insert_with(|| time.clone());
        }
        template
    }

    fn restarted_at(&self) -> Option<&String> {
        self.live?.spec.as_ref()?.template.metadata.as_ref()?.annotations.as_ref()?.get(RESTARTED_AT)
    }

    fn built_template(&self) -> PodTemplateSpec {
        self.recorded_template().unwrap_or_else(|| self.new_template())
    }

    fn recorded_template(&self) -> Option<PodTemplateSpec> {
        let record = Some(self.live?.annotations()).filter(|record| record.get(BUILT_FOR) == Some(&self.plan_digest()));
        serde_json::from_str(record?.get(BUILT_TEMPLATE)?).ok()
    }

    /// Covers every field in which the pods of two plans can differ.
    fn plan_digest(&self) -> String {
        let plan = self.plan;
        let (what, place) = ((&plan.runtime_image, &plan.commit), (&plan.gpu_request, &plan.node_selector_terms));
        let unshared = digest(&(&plan.spec_digest, plan.version, what, place, plan.shards, plan.max_context_tokens));
        // Earlier releases recorded no share, and their digests must stay.
        plan.gpu_share.as_ref().map_or(unshared.clone(), |share| digest(&(unshared, share, plan.memory_fraction)))
    }
}
