//! `model.huggingFace`: a repository on the Hugging Face hub, or on a mirror.

use std::collections::BTreeSet;

use futures::FutureExt;
use k8s_openapi::api::core::v1::{EnvVar, Volume, VolumeMount};
use shardwright_crds::{HuggingFace, Plan, SecretKey};
use shardwright_hub::{Error as HubError, Missing, PinnedConfig};
use shardwright_storage::{check_weights, other_format};

use super::config::sizing_fields;
use super::reading::Reading;
use super::secret::read_secret;
use super::traits::{Clients, ConfigAccess, FetchedConfig, Source};
use super::variables::Variable;
use crate::claim::ClaimRef;
use crate::digest::digest;
use crate::env;
use crate::names::SCRATCH_FOLDER;
use crate::reason::{Cause, Reason};
use crate::settings::Settings;

/// Where the cache claim is mounted.
const CACHE_FOLDER: &str = "/hub";

/// What a pod needs for any repository.
pub fn hub_env(settings: &Settings) -> Vec<EnvVar> {
    let home = format!("{SCRATCH_FOLDER}/huggingface");
    let mut variables = vec![env::plain("HF_HOME", &home), env::plain("HF_ENDPOINT", &settings.hub_endpoint)];
    variables.extend(settings.hub_variables.iter().map(|(name, value)| env::plain(name, value)));
    variables
}

impl Source for HuggingFace {
    fn location(&self) -> String {
        self.repo.clone()
    }

    fn served_name(&self) -> Option<&str> {
        Some(&self.repo)
    }

    fn variables(&self) -> Vec<Variable> {
        Vec::from_iter(self.token_secret_ref.clone().map(|token| Variable::Secret("HF_TOKEN", token)))
    }

    fn env(&self, settings: &Settings) -> Vec<EnvVar> {
        let mut variables = hub_env(settings);
        variables.extend(self.cache.as_ref().map(|_| env::plain("HF_HUB_CACHE", CACHE_FOLDER)));
        variables.extend(self.variables().into_iter().map(Variable::for_pod));
        variables
    }

    fn mount(&self) -> Option<(Volume, VolumeMount)> {
        Some(self.claim()?.mount("hub", CACHE_FOLDER))
    }

    fn claim(&self) -> Option<ClaimRef<'_>> {
        Some(ClaimRef { name: &self.cache.as_ref()?.claim_name, read_only: false })
    }

    fn revision_digest(&self, replan: Option<&str>) -> String {
        // Stored digests are of `[hub, volume, replan]`.
        digest(&((&self.repo, &self.revision), (), replan))
    }

    fn needs_download(&self, plan: &Plan, current_plan: Option<&Plan>) -> bool {
        self.cache.is_none() || current_plan.is_none_or(|current_plan| current_plan.commit != plan.commit)
    }

    fn config_access(&self, pinned_commit: Option<&str>, reading: Reading, clients: Clients) -> ConfigAccess {
        let revision = pinned_commit.unwrap_or(&self.revision).to_owned();
        ConfigAccess::Remote(fetch_config(Self { revision, ..self.clone() }, reading, clients).boxed())
    }
}

async fn fetch_config(wanted: HuggingFace, reading: Reading, clients: Clients) -> Result<FetchedConfig, Cause> {
    let token = match &wanted.token_secret_ref {
        Some(reference) => read_secret(&clients.secrets, reference, "tokenSecretRef").await?,
        None => None,
    };
    let remedy = token.is_none().then(|| token_remedy(wanted.token_secret_ref.as_ref(), reading.field()));
    let (hub, repo) = (&clients.hub.with_token(token), &wanted.repo);
    let to_cause = |error| explain(&error, remedy.as_deref());
    let PinnedConfig { commit, json } = match hub.config(repo, &wanted.revision).await {
        Err(error @ HubError::NotFound { missing: Missing::Config(_), .. }) => {
            let names = hub.file_names(repo, &wanted.revision).await.map(BTreeSet::from_iter);
            return Err(
                match names.filter(|names| !names.contains("model.safetensors")).as_ref().and_then(other_format) {
                    Some(other) => {
                        Reason::UnsupportedModel.because(format!("{repo} has no config.json. It has {other}."))
                    }
                    None => to_cause(error),
                },
            );
        }
        config => config.map_err(to_cause)?,
    };
    let read = |file: String| {
        let commit = &commit;
        async move { hub.text(repo, commit, &file).await.map_err(to_cause) }
    };
    let (config, names) = tokio::join!(sizing_fields(&json, reading, read), hub.file_names(repo, &commit));
    let config = config?;
    // A list that lacks the file just read is a mirror's partial one.
    if let Some(names) = names.map(BTreeSet::from_iter).filter(|names| names.contains("config.json")) {
        check_weights(repo, &names, |index| read(index.to_owned()).map(|text| text.ok()?)).await?;
    }
    Ok(FetchedConfig { commit: Some(commit), config })
}

fn token_remedy(reference: Option<&SecretKey>, field: &str) -> String {
    match reference {
        Some(SecretKey { name, key, .. }) => format!("Put it under the key {key} of Secret {name}."),
        None => format!("Put it in a Secret, and name that in {field}.huggingFace.tokenSecretRef."),
    }
}

fn explain(error: &HubError, token_remedy: Option<&str>) -> Cause {
    let reason = match error {
        HubError::InvalidId { .. } => Reason::InvalidSpec,
        HubError::NotFound { .. } => Reason::ModelNotFound,
        HubError::AdapterOnly { .. } => Reason::UnsupportedModel,
        HubError::AccessDenied { .. } => Reason::ModelAccessDenied,
        _ => Reason::SourceUnreachable,
    };
    let wants_token =
        matches!(error, HubError::AccessDenied { .. } | HubError::NotFound { missing: Missing::Repo, .. });
    match token_remedy.filter(|_| wants_token) {
        Some(remedy) => reason.because(format!("{error}. {remedy}")),
        None => reason.because(error),
    }
}
