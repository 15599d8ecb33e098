use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::Blueprint;

/// To Kubernetes, no deadline. A download may take hours, and the runtime exits by itself if it stalls.
const NO_DEADLINE: i32 = i32::MAX;

/// How a rollout replaces each pod.
#[derive(Clone, Copy)]
pub enum Replacement {
    StopOldFirst,
    StartNewFirst,
}

impl Blueprint<'_> {
    pub fn deployment(&self, replacement: Replacement) -> Deployment {
        let spec = DeploymentSpec {
            replicas: Some(self.spec.replicas),
            selector: LabelSelector { match_labels: Some(self.selector_labels()), match_expressions: None },
            strategy: Some(strategy(replacement)),
            progress_deadline_seconds: Some(NO_DEADLINE),
            template: self.pod_template(),
            ..Default::default()
        };
        Deployment { metadata: self.owned_metadata(), spec: Some(spec), status: None }
    }
}

fn strategy(replacement: Replacement) -> DeploymentStrategy {
    let (surge, unavailable) = match replacement {
        Replacement::StopOldFirst => (0, 1),
        Replacement::StartNewFirst => (1, 0),
    };
    DeploymentStrategy {
        type_: Some("RollingUpdate".to_owned()),
        rolling_update: Some(RollingUpdateDeployment {
            max_surge: Some(IntOrString::Int(surge)),
            max_unavailable: Some(IntOrString::Int(unavailable)),
        }),
    }
}
