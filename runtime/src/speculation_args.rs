//! The flags for speculative decoding, with vLLM's and TGI's forms of them.

use anyhow::{Result, bail, ensure};
use clap::Args;
use serde::Deserialize;
use shardwright_planner::{SpeculativeConfig, SpeculativeMethod};

use crate::values::{self, JsonObject};

#[derive(Args)]
#[command(next_help_heading = "Speculative decoding")]
pub struct SpeculationArgs {
    /// Draft several tokens, and verify them in one step. The output stays the same
    #[arg(long, value_name = "ngram|draft|mtp|eagle3")]
    speculation: Option<SpeculativeMethod>,
    /// For `draft`, a smaller model with the same vocabulary; for `eagle3`, a head. A hub id, a folder or a URI
    #[arg(long, value_name = "MODEL")]
    draft_model: Option<String>,
    /// As --revision, for the draft model
    #[arg(long, value_name = "REVISION")]
    draft_revision: Option<String>,
    /// The most tokens that are drafted for a sequence in one step [default: 7; for `ngram` 15, unless the model is a hybrid]
    #[arg(long, value_name = "N")]
    num_speculative_tokens: Option<u32>,
    /// vLLM's form of the four above.
    #[arg(long, hide = true, value_parser = values::json_object)]
    speculative_config: Vec<JsonObject>,
    /// TGI's form of `--speculation ngram --num-speculative-tokens N`.
    #[arg(long, hide = true)]
    speculate: Option<u32>,
}

/// What the flags ask for.
#[derive(Debug, PartialEq)]
pub struct Speculation {
    pub method: SpeculativeMethod,
    pub num_speculative_tokens: Option<u32>,
    pub draft_model: Option<String>,
    pub draft_revision: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct VllmConfig {
    method: Option<String>,
    model: Option<String>,
    revision: Option<String>,
    num_speculative_tokens: Option<u32>,
    prompt_lookup_min: Option<u32>,
    prompt_lookup_max: Option<u32>,
    draft_tensor_parallel_size: Option<u32>,
    disable_by_batch_size: Option<u32>,
}

impl SpeculationArgs {
    /// `planned` is what the operator's plan document says. Our own flags win over the other servers', but a
    /// method must be the same in both.
    pub fn resolve(&self, planned: Option<SpeculativeConfig>) -> Result<Option<Speculation>> {
        let vllm = self.vllm_config()?;
        let of_tgi = self.speculate.filter(|tokens| *tokens > 0);
        let of_vllm = vllm.method.as_deref().map(vllm_method).transpose()?;
        if let Some((ours, theirs)) = self.speculation.zip(of_vllm).filter(|(ours, theirs)| ours != theirs) {
            bail!("--speculation is {ours}, but the method of --speculative-config is {theirs}");
        }
        let method = planned.map(|config| config.method).or(self.speculation).or(of_vllm);
        let method = method.or(of_tgi.map(|_| SpeculativeMethod::Ngram));
        let draft_model = self.draft_model.clone().or(vllm.model);
        let draft_revision = self.draft_revision.clone().or(vllm.revision);
        let tokens = planned.map(|config| config.num_speculative_tokens).or(self.num_speculative_tokens);
        let num_speculative_tokens = tokens.or(vllm.num_speculative_tokens).or(of_tgi);

        ensure!(draft_revision.is_none() || draft_model.is_some(), "--draft-revision needs --draft-model");
        let Some(method) = method.or(draft_model.as_ref().map(|_| SpeculativeMethod::Draft)) else {
            ensure!(self.speculative_config.is_empty(), "--speculative-config needs a `method` or a `model`");
            ensure!(num_speculative_tokens.is_none(), "--num-speculative-tokens needs --speculation");
            return Ok(None);
        };
        match (method.has_draft_model(), &draft_model) {
            (true, None) => bail!("speculation by {method} needs --draft-model"),
            (false, Some(name)) => bail!("speculation by {method} takes no draft model, but {name} was given"),
            _ => Ok(Some(Speculation { method, num_speculative_tokens, draft_model, draft_revision })),
        }
    }

    fn vllm_config(&self) -> Result<VllmConfig> {
        let mut config: VllmConfig = match serde_json::from_value(values::merged(&self.speculative_config).into()) {
            Ok(config) => config,
            Err(error) => bail!("--speculative-config: {error}"),
        };
        if config.model.take_if(|model| ["ngram", "[ngram]"].contains(&model.as_str())).is_some() {
            config.method.get_or_insert_with(|| "ngram".to_owned());
        }
        let without_effect = [
            (
                config.prompt_lookup_min.or(config.prompt_lookup_max),
                "prompt_lookup_min and _max",
                "the longest match counts",
            ),
            (config.draft_tensor_parallel_size, "draft_tensor_parallel_size", "a draft has the model's shards"),
            (config.disable_by_batch_size, "disable_by_batch_size", "speculation stops where it no longer pays"),
        ];
        for (_, name, reason) in without_effect.iter().filter(|(value, ..)| value.is_some()) {
            tracing::warn!("--speculative-config: nothing is changed by {name}: {reason}");
        }
        Ok(config)
    }
}

fn vllm_method(name: &str) -> Result<SpeculativeMethod> {
    // It has had a name for each family's head, such as `deepseek_mtp`.
    let ours = if name.ends_with("_mtp") { "mtp" } else { name.strip_suffix("_model").unwrap_or(name) };
    ours.parse()
        .or_else(|_| bail!("--speculative-config: the method must be ngram, draft_model, mtp or eagle3, not {name}"))
}
