//! What the operator needs to know about each kind of object that it makes.

use std::collections::HashSet;
use std::fmt::Debug;

use k8s_openapi::api::apps::v1::{Deployment, DeploymentStatus, StatefulSet};
use k8s_openapi::api::batch::v1::{Job, JobStatus};
use k8s_openapi::api::core::v1::{Secret, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::{Metadata, NamespaceResourceScope};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::claim_template::ResourceClaimTemplate;
use super::managed_fields::is_hand_edit;

pub trait Owned:
    Metadata<Ty = ObjectMeta, Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
    + Send
    + Sync
    + 'static
{
    /// If so, the object is never changed, and another spec is another object with another name.
    const HAS_IMMUTABLE_SPEC: bool = false;

    /// Drops the parts of the status that the operator does not read.
    fn trim_status(&mut self) {}

    /// Works around what server-side apply would get wrong for this kind.
    fn prepare_for_apply(&mut self) {}

    /// Whether it has a list that the API server allows but server-side apply refuses.
    fn has_duplicate_keys(&self) -> bool {
        false
    }
}

impl Owned for Deployment {
    fn trim_status(&mut self) {
        let conditions = self.status.take().and_then(|status| status.conditions).into_iter().flatten();
        let failures = conditions.filter(|condition| condition.type_ == "ReplicaFailure");
        self.status = Some(DeploymentStatus { conditions: Some(failures.collect()), ..Default::default() });
    }

    /// The API server derives some fields from others, but only while they are unset. If no manager owned them, they
    /// would keep their first value for ever. So they are applied too, with the value that it would derive.
    fn prepare_for_apply(&mut self) {
        let Some(pod) = self.spec.as_mut().and_then(|spec| spec.template.spec.as_mut()) else { return };
        // The deprecated alias would bring back a serviceAccountName that was removed.
        pod.service_account.clone_from(&pod.service_account_name);
        for container in &mut pod.containers {
            let policy = default_pull_policy(container.image.as_deref().unwrap_or_default());
            container.image_pull_policy.get_or_insert_with(|| policy.to_owned());
        }
    }

    /// A template that an older operator recorded may name a pull secret twice. Correcting it would restart the pods.
    fn has_duplicate_keys(&self) -> bool {
        let pod = self.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
        let mut seen = HashSet::new();
        !pod.iter().flat_map(|pod| pod.image_pull_secrets.iter().flatten()).all(|secret| seen.insert(&secret.name))
    }
}

impl Owned for StatefulSet {
    fn trim_status(&mut self) {
        self.status = None;
    }
}

impl Owned for NetworkPolicy {}

impl Owned for Secret {
    const HAS_IMMUTABLE_SPEC: bool = true;
}

impl Owned for Service {
    fn trim_status(&mut self) {
        self.status = None;
    }
}

impl Owned for PodDisruptionBudget {
    fn trim_status(&mut self) {
        self.status = None;
    }
}

impl Owned for ResourceClaimTemplate {
    const HAS_IMMUTABLE_SPEC: bool = true;
}

impl Owned for Job {
    const HAS_IMMUTABLE_SPEC: bool = true;

    fn trim_status(&mut self) {
        let conditions = self.status.take().and_then(|status| status.conditions).into_iter().flatten();
        let ends = conditions.filter(|condition| ["Complete", "Failed"].contains(&condition.type_.as_str()));
        self.status = Some(JobStatus { conditions: Some(ends.collect()), ..Default::default() });
    }
}

/// Without the fields that change as pods come and go, so that those changes trigger no reconcile.
pub fn trimmed<K: Owned>(mut object: K) -> K {
    object.trim_status();
    object.metadata_mut().resource_version = None;
    object.managed_fields_mut().retain(is_hand_edit);
    object
}

pub fn belongs_to(object: &impl Owned, owner: &ObjectMeta) -> bool {
    object.owner_references().iter().any(|reference| Some(&reference.uid) == owner.uid.as_ref())
}

/// Why the Deployment's pods cannot be created, as under a quota or an admission policy.
pub fn replica_failure(deployment: &Deployment) -> Option<&str> {
    let mut conditions = deployment.status.as_ref()?.conditions.iter().flatten();
    let found = conditions.find(|condition| condition.type_ == "ReplicaFailure" && condition.status == "True")?;
    Some(found.message.as_deref().unwrap_or_default())
}

pub fn job_failure(job: &Job) -> Option<&str> {
    let mut conditions = job.status.as_ref()?.conditions.iter().flatten();
    let found = conditions.find(|condition| condition.type_ == "Failed" && condition.status == "True")?;
    Some(found.message.as_deref().unwrap_or_default())
}

/// Kubernetes' rule: `Always` for the tag `latest`, which is implied if there is neither a tag nor a digest.
fn default_pull_policy(image: &str) -> &'static str {
    let (name, has_digest) = image.split_once('@').map_or((image, false), |(name, _)| (name, true));
    // A colon before the last slash belongs to the registry's port.
    let tag = name.rsplit('/').next().and_then(|last| last.split_once(':')).map(|(_, tag)| tag);
    if tag.map_or(!has_digest, |tag| tag == "latest") { "Always" } else { "IfNotPresent" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_tag_is_always_pulled() {
        assert_eq!(["a", "a:latest", "host:5000/a", "a:latest@sha256:0"].map(default_pull_policy), ["Always"; 4]);
        assert_eq!(["a:1", "host:5000/a:1", "a@sha256:0"].map(default_pull_policy), ["IfNotPresent"; 3]);
    }
}
