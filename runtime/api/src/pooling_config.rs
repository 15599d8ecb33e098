//! What sentence-transformers does to a text before the model, and to the model's output after it.

use std::borrow::Cow;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use shardwright_planner::{Plan, Task};
use shardwright_text::TextProcessor;

/// The files of an embedder or a reranker. One that it lacks is null.
pub struct PoolingFiles {
    /// config.json, with any `pooler_config`.
    pub config: Value,
    /// sentence_bert_config.json.
    pub transformer: Value,
    /// config_sentence_transformers.json.
    pub library: Value,
}

pub struct PoolingConfig {
    /// A longer input is cut.
    pub(crate) max_tokens: usize,
    /// The default prompt, which goes before each input and each query.
    pub(crate) prompt: String,
    /// With `do_lower_case`, the special tokens that keep their capitals.
    lower_case_except: Option<Vec<String>>,
    pub(crate) normalizes: bool,
    /// The size of an embedding, as the model gives it.
    pub(crate) hidden: usize,
    /// `truncate_dim`.
    pub(crate) default_dimensions: usize,
    activation: Activation,
}

#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Activation {
    Identity,
    Sigmoid,
    Tanh,
}

impl PoolingConfig {
    pub fn new(files: &PoolingFiles, plan: &Plan, text: &TextProcessor) -> Result<Self> {
        let PoolingFiles { config, transformer, library } = files;
        let max_seq_length = config["pooler_config"]["max_seq_length"].as_u64().map(|length| length as usize);
        let context = plan.max_context_tokens() as usize;
        let hidden = plan.model().hidden as usize;
        let special = (0..text.vocabulary.size as u32).filter_map(|token| text.vocabulary.special(token));
        let cased = || special.filter(|token| token.contains(char::is_uppercase)).map(str::to_owned).collect();
        Ok(Self {
            max_tokens: max_seq_length.or(text.max_length).map_or(context, |length| length.min(context)),
            prompt: default_prompt(library)?,
            lower_case_except: (transformer["do_lower_case"] == true).then(cased),
            normalizes: plan.model().normalizes_embeddings(),
            hidden,
            default_dimensions: match &library["truncate_dim"] {
                Value::Null => hidden,
                size => {
                    let size = size.as_u64().filter(|size| *size > 0);
                    let problem = "config_sentence_transformers.json: `truncate_dim` must be a positive whole number";
                    hidden.min(size.context(problem)? as usize)
                }
            },
            activation: if plan.task() == Task::Rerank { activation(files)? } else { Activation::Identity },
        })
    }

    /// For `/info`.
    pub(crate) fn describe(&self, task: Task) -> Value {
        let mut info = json!({
            "maxInputTokens": self.max_tokens,
            "prompt": self.prompt,
            "lowerCase": self.lower_case_except.is_some(),
        });
        if task == Task::Rerank {
            info["activation"] = json!(self.activation);
        } else {
            (info["dimensions"], info["normalize"]) = (self.default_dimensions.into(), self.normalizes.into());
        }
        info
    }

    /// A text is copied to put the prompt before it, and into lower case, which can lengthen it.
    pub(crate) fn memory_to_prepare(&self, text: &str) -> usize {
        let copies = usize::from(!self.prompt.is_empty()) + if self.lower_case_except.is_some() { 3 } else { 0 };
        copies * (self.prompt.len() + text.len())
    }

    /// The text that the tokenizer gets.
    pub(crate) fn prepare<'a>(&self, prompt: &str, text: &'a str) -> Cow<'a, str> {
        let text = if prompt.is_empty() { text.into() } else { Cow::from([prompt, text].concat()) };
        match &self.lower_case_except {
            Some(special) => lower_case(&text, special).into(),
            None => text,
        }
    }

    pub(crate) fn score(&self, logit: f32) -> f32 {
        match self.activation {
            Activation::Identity => logit,
            Activation::Sigmoid => 1.0 / (1.0 + (-logit).exp()),
            Activation::Tanh => logit.tanh(),
        }
    }
}

fn default_prompt(library: &Value) -> Result<String> {
    let Some(name) = library["default_prompt_name"].as_str() else { return Ok(String::new()) };
    match library["prompts"][name].as_str() {
        Some(prompt) => Ok(prompt.into()),
        // The library always has these two, empty unless they are set.
        None if ["query", "document"].contains(&name) => Ok(String::new()),
        None => bail!("config_sentence_transformers.json has no prompt named `{name}`, which is its default"),
    }
}

/// Each version of the library saves it in another place.
fn activation(PoolingFiles { config, library, .. }: &PoolingFiles) -> Result<Activation> {
    let places = [
        &library["activation_fn"],
        &config["sentence_transformers"]["activation_fn"],
        &config["sbert_ce_default_activation_function"],
    ];
    let Some(path) = places.into_iter().find(|path| !path.is_null()) else { return Ok(Activation::Sigmoid) };
    match path.as_str().and_then(|path| path.strip_prefix("torch.nn.")?.rsplit('.').next()) {
        Some("Identity") => Ok(Activation::Identity),
        Some("Sigmoid") => Ok(Activation::Sigmoid),
        Some("Tanh") => Ok(Activation::Tanh),
        _ => bail!("the reranker's activation function {path} is not supported; Identity, Sigmoid and Tanh are"),
    }
}

/// As the tokenizer's `Lowercase` normalizer would: a character at a time, and after special tokens are split off.
fn lower_case(mut text: &str, special: &[String]) -> String {
    let mut lower = String::with_capacity(text.len());
    while let Some(letter) = text.chars().next() {
        let token = special.iter().find(|token| text.starts_with(token.as_str()));
        match token {
            Some(token) => lower += token,
            None => lower.extend(letter.to_lowercase()),
        }
        text = &text[token.map_or(letter.len_utf8(), String::len)..];
    }
    lower
}

#[cfg(test)]
mod tests {
    #[test]
    fn lower_case_spares_special_tokens_and_has_no_final_sigma() {
        assert_eq!(super::lower_case("ΟΔΟΣ [SEP] [Sep] É", &["[SEP]".into()]), "οδοσ [SEP] [sep] é");
    }
}
