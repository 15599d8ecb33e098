//! `speculation.model`: a second source, which a pod reaches beside the model's.

use k8s_openapi::api::core::v1::{EnvVar, Volume, VolumeMount};
use shardwright_crds::{InferenceModelSpec, ModelSource, Plan};
use shardwright_protocol::{DRAFT_VARIABLE_PAIRS, DRAFT_VARIABLE_PREFIX};

use super::reading::Reading;
use super::traits::Source;
use super::variables::{Variable, withheld};
use super::volume::folder_in;
use crate::digest::digest;
use crate::env;
use crate::names::DRAFT_VOLUME;
use crate::reason::Cause;

const MOUNT_PATH: &str = "/draft";

#[derive(Clone, Copy)]
pub struct Draft<'a> {
    pub source: &'a dyn Source,
    pub fields: &'a ModelSource,
    pub(super) spec: &'a InferenceModelSpec,
}

/// Says that `cause` is about the draft model, since a source words its failures alike for any model.
pub fn about_draft(cause: Cause) -> Cause {
    cause.reason.because(format!("The draft model ({}): {}", Reading::DRAFT.field(), cause.message))
}

impl Draft<'_> {
    /// The value of `--draft-model`.
    pub fn location(self) -> String {
        self.fields.volume.as_ref().map_or_else(|| self.source.location(), |volume| folder_in(MOUNT_PATH, volume))
    }

    pub fn mount(self) -> Option<(Volume, VolumeMount)> {
        Some(self.source.claim()?.mount(DRAFT_VOLUME, MOUNT_PATH))
    }

    /// What `status.draftSource` is known by.
    pub fn digest(self, replan: Option<&str>) -> String {
        digest(&(self.fields, replan))
    }

    pub fn is_downloaded(self) -> bool {
        self.fields.volume.is_none()
    }

    /// Whether its download goes to the model's cache claim, which holds only the hub's repositories.
    pub fn is_cached(self) -> bool {
        self.fields.hugging_face.is_some()
            && self.spec.model.hugging_face.as_ref().is_some_and(|hub| hub.cache.is_some())
    }

    /// Whether the pods of `plan` would have to fetch its files over the network.
    pub fn needs_download(self, plan: &Plan, current_plan: Option<&Plan>) -> bool {
        let commit = |plan: &Plan| plan.speculation.as_ref()?.draft_commit.clone();
        let is_in_cache = self.is_cached() && current_plan.is_some_and(|current| commit(current) == commit(plan));
        plan.speculation.is_some() && self.is_downloaded() && !is_in_cache
    }

    /// Its settings and credentials for the runtime's container. Those of `base`, the model's source, are unset for it.
    pub fn env(self, base: &dyn Source) -> Vec<EnvVar> {
        let mut variables = Vec::from_iter(self.source.variables().into_iter().map(Variable::for_pod));
        let is_inherited = |name: &&str| self.is_downloaded() && variables.iter().all(|own| own.name != *name);
        let unset =
            withheld(base.variables(), &self.spec.pod.env).filter(is_inherited).map(|name| env::plain(name, ""));
        variables.extend(Vec::from_iter(unset));
        let prefixed = |each: EnvVar| EnvVar { name: format!("{DRAFT_VARIABLE_PREFIX}{}", each.name), ..each };
        variables.into_iter().map(prefixed).collect()
    }

    /// The spec's `env` as the runtime applies it to the draft: the prefixed names win, and then the draft's own fields.
    pub fn users_env(self) -> Vec<EnvVar> {
        let (users, own) = (&self.spec.pod.env, self.source.variables());
        let unprefixed = |each: &EnvVar| {
            Some(EnvVar { name: each.name.strip_prefix(DRAFT_VARIABLE_PREFIX)?.to_owned(), ..each.clone() })
        };
        let for_draft = Vec::from_iter(users.iter().filter_map(unprefixed));
        let is_replaced = |name: &str| {
            own.iter().any(|variable| variable.name() == name) || for_draft.iter().any(|each| each.name == name)
        };
        let is_stray = |name: &str| DRAFT_VARIABLE_PAIRS.iter().any(|(own, token)| name == *token && is_replaced(own));
        let shared = users.iter().filter(|each| !is_replaced(&each.name) && !is_stray(&each.name));
        shared.chain(&for_draft).cloned().collect()
    }
}
