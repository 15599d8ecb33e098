//! Checks that the objects which a spec names exist, so that no pod is stopped for one that could not start.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, EnvVar, PersistentVolumeClaim, PodSpec, Secret, ServiceAccount};
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use kube::api::{ApiResource, DynamicObject};
use kube::{Api, Client};
use shardwright_crds::InferenceModelSpec;

use crate::reason::{Cause, Reason, Unplanned};
use crate::source::{self, Reading};

/// These objects are not watched, so a failure is polled.
pub const RETRY: Duration = Duration::from_secs(5);
/// The fields that name a source's credentials.
const SOURCES: [&str; 2] = ["model", Reading::DRAFT.field()];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Secret,
    ConfigMap,
    ServiceAccount,
    PriorityClass,
    RuntimeClass,
    PersistentVolumeClaim,
}

#[derive(Debug, PartialEq)]
struct Reference<'a> {
    kind: Kind,
    name: &'a str,
    key: Option<&'a str>,
    /// Where the spec names it.
    field: &'static str,
}

/// `running` is the pod that the spec would replace. The claims of the sources are checked where they are read.
pub async fn check(
    spec: &InferenceModelSpec,
    running: Option<&PodSpec>,
    client: &Client,
    namespace: &str,
) -> Result<(), Unplanned> {
    // A new model's source is always read, which says more about its credentials. An edited model's may not be.
    let sources = [source::of(&spec.model).ok(), source::draft_of(spec).map(|draft| draft.source)];
    let credentials = sources.map(|source| {
        source.filter(|_| running.is_some()).map(|source| source.env(&Default::default())).unwrap_or_default()
    });
    look_up(references(spec, &credentials, running), client, namespace).await
}

/// Whether all that `pod` needs to start is known to exist.
pub async fn exist_for(pod: &PodSpec, client: &Client, namespace: &str) -> bool {
    let mut all = References::default();
    for container in &pod.containers {
        all.add_variables("env", container.env.as_deref().unwrap_or_default());
    }
    for volume in pod.volumes.iter().flatten() {
        let secret = volume.secret.as_ref().filter(|secret| secret.optional != Some(true));
        let secret = secret.and_then(|secret| secret.secret_name.as_ref());
        secret.iter().for_each(|name| all.add("volumes", Kind::Secret, name, None));
        let claim = volume.persistent_volume_claim.as_ref().map(|claim| &claim.claim_name);
        claim.iter().for_each(|name| all.add("volumes", Kind::PersistentVolumeClaim, name, None));
    }
    all.add_names([&pod.service_account_name, &pod.priority_class_name, &pod.runtime_class_name]);
    look_up(all.sorted(), client, namespace).await.is_ok()
}

async fn look_up(references: Vec<Reference<'_>>, client: &Client, namespace: &str) -> Result<(), Unplanned> {
    let mut problems = BTreeMap::new();
    for same_object in references.chunk_by(|one, other| (one.kind, one.name) == (other.kind, other.name)) {
        let Reference { kind, name, .. } = same_object[0];
        // The name becomes part of a URL, so one that no object can have is not asked for.
        let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
            && name.starts_with(char::is_alphanumeric);
        let fetched = if is_name { kind.api(client, namespace).get_opt(name).await } else { Ok(None) };
        let object = match fetched {
            // Roles that were written for an earlier release. If the object is missing, the edit is rolled back.
            Err(kube::Error::Api(refusal)) if refusal.code == 403 => {
                tracing::warn!("cannot check a reference: {}", refusal.message);
                continue;
            }
            fetched => {
                fetched.map_err(|error| Cause::not_fetched(&format!("{kind:?} {name}"), error).retry_after(RETRY))?
            }
        };
        problems.extend(same_object.iter().filter_map(|each| Some((each.problem(object.as_ref())?, each.field))));
    }
    if problems.is_empty() {
        return Ok(());
    }
    let is_of_source = problems.values().all(|field| SOURCES.contains(field));
    let reason = if is_of_source { Reason::ModelAccessDenied } else { Reason::ReferenceNotFound };
    Err(reason.because(Vec::from_iter(problems.into_keys()).join(" ")).retry_after(RETRY))
}

fn references<'a>(
    spec: &'a InferenceModelSpec,
    credentials: &'a [Vec<EnvVar>],
    running: Option<&PodSpec>,
) -> Vec<Reference<'a>> {
    let mut all = References::default();
    if let Some(secret) = &spec.api_key_secret_ref {
        all.add("apiKeySecretRef", Kind::Secret, &secret.name, Some(&secret.key));
    }
    if let Some(map) = spec.chat_template.as_ref().and_then(|template| template.config_map_key_ref.as_ref()) {
        all.add("chatTemplate", Kind::ConfigMap, &map.name, Some(&map.key));
    }
    for claim in spec.lora.iter().flat_map(|lora| &lora.claim_names) {
        all.add("lora.claimNames", Kind::PersistentVolumeClaim, claim, None);
    }
    all.add_variables("env", &spec.pod.env);
    for (field, variables) in SOURCES.into_iter().zip(credentials) {
        all.add_variables(field, variables);
    }
    all.add_names([&spec.pod.service_account_name, &spec.pod.priority_class_name, &spec.pod.runtime_class_name]);
    // A pod starts without a missing pull secret if its image is public, so only one that an edit adds must exist.
    let is_added =
        |secret| running.is_some_and(|pod| !pod.image_pull_secrets.iter().flatten().any(|had| had == secret));
    for secret in spec.pod.image_pull_secrets.iter().filter(|secret| is_added(*secret)) {
        all.add("imagePullSecrets", Kind::Secret, &secret.name, None);
    }
    all.sorted()
}

#[derive(Default)]
struct References<'a>(Vec<Reference<'a>>);

impl<'a> References<'a> {
    fn add(&mut self, field: &'static str, kind: Kind, name: &'a str, key: Option<&'a str>) {
        self.0.extend((!name.is_empty()).then_some(Reference { kind, name, key, field }));
    }

    fn add_variables(&mut self, field: &'static str, variables: &'a [EnvVar]) {
        for source in variables.iter().filter_map(|variable| variable.value_from.as_ref()) {
            if let Some(secret) = source.secret_key_ref.as_ref().filter(|secret| secret.optional != Some(true)) {
                self.add(field, Kind::Secret, &secret.name, Some(&secret.key));
            }
            if let Some(map) = source.config_map_key_ref.as_ref().filter(|map| map.optional != Some(true)) {
                self.add(field, Kind::ConfigMap, &map.name, Some(&map.key));
            }
        }
    }

    fn add_names(&mut self, [service_account, priority_class, runtime_class]: [&'a Option<String>; 3]) {
        for (field, kind, name) in [
            ("serviceAccountName", Kind::ServiceAccount, service_account),
            ("priorityClassName", Kind::PriorityClass, priority_class),
            ("runtimeClassName", Kind::RuntimeClass, runtime_class),
        ] {
            name.iter().for_each(|name| self.add(field, kind, name, None));
        }
    }

    /// Those to one object come together, so that it is read once.
    fn sorted(mut self) -> Vec<Reference<'a>> {
        self.0.sort_by_key(|reference| (reference.kind as u8, reference.name));
        self.0
    }
}

impl Kind {
    fn api(self, client: &Client, namespace: &str) -> Api<DynamicObject> {
        let namespaced = |resource| Api::namespaced_with(client.clone(), namespace, &resource);
        match self {
            Self::Secret => namespaced(ApiResource::erase::<Secret>(&())),
            Self::ConfigMap => namespaced(ApiResource::erase::<ConfigMap>(&())),
            Self::ServiceAccount => namespaced(ApiResource::erase::<ServiceAccount>(&())),
            Self::PersistentVolumeClaim => namespaced(ApiResource::erase::<PersistentVolumeClaim>(&())),
            Self::PriorityClass => Api::all_with(client.clone(), &ApiResource::erase::<PriorityClass>(&())),
            Self::RuntimeClass => Api::all_with(client.clone(), &ApiResource::erase::<RuntimeClass>(&())),
        }
    }
}

impl Reference<'_> {
    fn problem(&self, object: Option<&DynamicObject>) -> Option<String> {
        let Self { kind, name, key, field } = self;
        let Some(object) = object else {
            return Some(format!("{kind:?} {name} does not exist, but {field} names it."));
        };
        let missing = key.filter(|key| object.data["data"][key].is_null())?;
        Some(format!("{kind:?} {name} has no key {missing}, which {field} names."))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::spec;

    #[test]
    fn optional_variables_and_the_pull_secrets_that_a_pod_ran_without_are_not_needed() {
        let variable = |name, optional| json!({"name": "A", "valueFrom": {"secretKeyRef": {"name": name, "key": "k", "optional": optional}}});
        let spec = spec(json!({
            "env": [variable("needed", false), variable("optional", true)],
            "imagePullSecrets": [{"name": "had"}, {"name": "added"}],
        }));
        let names =
            |running| Vec::from_iter(references(&spec, &[], running).into_iter().map(|reference| reference.name));
        let running = serde_json::from_value(json!({"containers": [], "imagePullSecrets": [{"name": "had"}]})).unwrap();
        assert_eq!(names(None), ["needed"]);
        assert_eq!(names(Some(&running)), ["added", "needed"]);
    }
}
