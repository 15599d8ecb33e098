//! The Deployment, which keeps its pod template for as long as its plan stays.

use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use shardwright_crds::Revision;

use super::{Builder, owned_metadata};
use crate::digest::to_json;
use crate::history::{self, History};
use crate::names::RESTARTED_AT;

/// Kubernetes reads this as no deadline. It would count a long download as a stall, so the operator keeps its own.
const NO_DEADLINE: i32 = i32::MAX;

impl Builder<'_> {
    /// The plan with its pod template, which is built only if the plan has had none.
    pub fn revision(&self, history: &History) -> Revision {
        let built = || Revision { plan: self.plan.clone(), pod_template: to_json(&self.new_template()) };
        history.revision_for(self.plan, self.live).unwrap_or_else(built)
    }

    pub fn deployment(
        &self,
        revision: &Revision,
        replicas: i32,
        rolling_update: RollingUpdateDeployment,
    ) -> Deployment {
        let mut metadata = owned_metadata(self.model, self.name());
        metadata.annotations = Some(history::annotations(revision));
        let strategy =
            DeploymentStrategy { type_: Some("RollingUpdate".to_owned()), rolling_update: Some(rolling_update) };
        let spec = DeploymentSpec {
            replicas: Some(replicas),
            selector: self.selector(),
            strategy: Some(strategy),
            progress_deadline_seconds: Some(NO_DEADLINE),
            template: self.pod_template(revision),
            ..Default::default()
        };
        Deployment { metadata, spec: Some(spec), status: None }
    }

    pub fn pod_template(&self, revision: &Revision) -> PodTemplateSpec {
        let mut template = history::template_of(revision).unwrap_or_default();
        if let Some(time) = self.restarted_at().filter(|_| !revision.plan.spans_nodes()) {
            let annotations = template.metadata.get_or_insert_default().annotations.get_or_insert_default();
            annotations.entry(RESTARTED_AT.to_owned()).or_insert_with(|| time.clone());
        }
        template
    }

    fn restarted_at(&self) -> Option<&String> {
        self.live?.spec.as_ref()?.template.metadata.as_ref()?.annotations.as_ref()?.get(RESTARTED_AT)
    }
}
