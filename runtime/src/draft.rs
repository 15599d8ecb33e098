//! Reads the draft model that the flags name.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Error, Result};
use shardwright_loader::{HubOptions, ModelFiles, WeightDownloads};
use shardwright_planner::{ModelConfig, Plan, Refusal, SpeculativeMethod};
use shardwright_protocol::{DRAFT_VARIABLE_PAIRS, DRAFT_VARIABLE_PREFIX};
use shardwright_text::TextProcessor;

use crate::cli::ModelArgs;
use crate::speculation_args::Speculation;

pub struct DraftModel {
    name: String,
    files: ModelFiles,
    weight_names: BTreeSet<String>,
}

/// For `shardwright plan`, which leaves the download cache as it is.
pub async fn plan_with(model: ModelConfig, asked: Option<Speculation>, loading: &ModelArgs) -> Result<ModelConfig> {
    let Some(asked) = asked else { return Ok(model) };
    let config = match &asked.draft_model {
        Some(name) => {
            Some(ModelFiles::config_only(name, &options(&asked, loading), false).await.with_context(|| failure(name))?)
        }
        None => None,
    };
    model.with_speculation(asked.method, asked.num_speculative_tokens, config.as_deref()).map_err(Error::msg)
}

/// For `shardwright serve`.
pub async fn serve_with(
    model: ModelConfig,
    asked: Option<Speculation>,
    loading: &ModelArgs,
) -> Result<(ModelConfig, Option<DraftModel>)> {
    let Some(asked) = asked else { return Ok((model, None)) };
    let (draft, config) = match &asked.draft_model {
        Some(name) => Some(DraftModel::open(name, &options(&asked, loading)).await.with_context(|| failure(name))?),
        None => None,
    }
    .unzip();
    let model = model.with_speculation(asked.method, asked.num_speculative_tokens, config.as_deref());
    Ok((model.map_err(Refusal::InvalidRequest)?, draft))
}

impl DraftModel {
    /// Also returns its config.
    async fn open(name: &str, options: &HubOptions) -> Result<(Self, String)> {
        let files = ModelFiles::open(name, options, Box::new(|_, _, _| ())).await?;
        let config = files.config().await?;
        Ok((Self { name: name.to_owned(), files, weight_names: BTreeSet::new() }, config))
    }

    /// Refuses it if it has another tokenizer, and finds its weights unless those are to be random.
    pub async fn check(&mut self, plan: &Plan, text: &TextProcessor, needs_weights: bool) -> Result<()> {
        // A head was trained on the model's own tokens.
        if plan.speculation().is_some_and(|config| config.method == SpeculativeMethod::Draft) {
            text.check_same_vocabulary(&self.files).await.with_context(|| failure(&self.name))?;
        }
        if needs_weights {
            self.weight_names = self.files.weight_names(plan).await.with_context(|| failure(&self.name))?;
        }
        Ok(())
    }

    /// The future does the fetching.
    pub fn download(&self) -> (Arc<WeightDownloads>, impl Future<Output = Result<()>>) {
        let (downloads, fetching) = WeightDownloads::start(&self.files, &self.weight_names, |_, _| ());
        (downloads, async { fetching.await.with_context(|| failure(&self.name)) })
    }

    /// Its name, and its commit if its source has those.
    pub fn identity(&self) -> (String, Option<String>) {
        (self.name.clone(), self.files.commit().map(str::to_owned))
    }
}

/// It shares the model's cache and credentials, unless variables give it others.
fn options(asked: &Speculation, loading: &ModelArgs) -> HubOptions {
    let own = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.to_str()?.strip_prefix(DRAFT_VARIABLE_PREFIX)?.to_owned(), value.into_string().ok()?))
    };
    let variables = without_stray_tokens(std::env::vars_os().filter_map(own).collect());
    HubOptions { revision: asked.draft_revision.clone(), variables, ..loading.hub_options() }
}

fn without_stray_tokens(mut variables: BTreeMap<String, String>) -> BTreeMap<String, String> {
    for (own, token) in DRAFT_VARIABLE_PAIRS {
        if variables.contains_key(own) {
            variables.entry(token.to_owned()).or_default();
        }
    }
    variables
}

fn failure(name: &str) -> String {
    format!("cannot use the draft model {name}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_of_the_draft_s_own_unsets_the_model_s_session_token() {
        let token = |names: &[&str]| {
            let variables = names.iter().map(|name| (name.to_string(), "own".to_owned())).collect();
            without_stray_tokens(variables).remove("AWS_SESSION_TOKEN")
        };
        assert_eq!(token(&["AWS_REGION"]), None);
        assert_eq!(token(&["AWS_ACCESS_KEY_ID"]).unwrap(), "");
        assert_eq!(token(&["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"]).unwrap(), "own");
    }
}
