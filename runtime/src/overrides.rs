//! Applies the flags that stand in for a model's own files: its config, chat template and generation config.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use shardwright_api::RequestDefaults;
use shardwright_loader::{ModelFiles, read_text_file};
use shardwright_planner::json::{parse_config, quantization_config};
use shardwright_planner::{Dtype, ModelConfig, Plan, Task};
use shardwright_text::TextProcessor;

use crate::cli::{DtypeChoice, ModelArgs, ServeArgs};
use crate::values::{JsonObject, merged};

const GENERATION_CONFIG: &str = "generation_config.json";

pub fn model_config(json: &str, arguments: &ModelArgs) -> Result<ModelConfig> {
    let model = ModelConfig::parse(json)?;
    let config = parse_config(json)?;
    if let Some(asked) = &arguments.quant_method {
        // Only ModelOpt's settings are admitted without a method, and it has several names.
        let stated =
            quantization_config(&config).map(|settings| settings["quant_method"].as_str().unwrap_or("modelopt"));
        match stated.map(|method| if method.starts_with("modelopt") { "modelopt" } else { method }) {
            Some(method) if method.eq_ignore_ascii_case(asked) => {}
            Some(method) => {
                bail!("--quantization {asked} does not match the checkpoint, which is {method}; leave it out")
            }
            None => bail!(
                "--quantization {asked} is for a checkpoint in that format, and this one is not quantised; \
                 int8 and int4 quantise it while it loads"
            ),
        }
    }
    let mut config = Value::Object(config);
    config["dtype"] = match (arguments.dtype, model.dtype) {
        (DtypeChoice::Bfloat16, Dtype::F16) => "bfloat16".into(),
        (DtypeChoice::Float16, Dtype::Bf16) => {
            let is_gemma = config["model_type"].as_str().is_some_and(|name| name.starts_with("gemma"));
            ensure!(!is_gemma, "--dtype float16 is too narrow for Gemma's activations; use bfloat16");
            "float16".into()
        }
        _ => return Ok(model),
    };
    // A serialised plan carries the config's text, so the text is edited and not the parsed model.
    Ok(ModelConfig::parse(&config.to_string())?)
}

/// The source of the template that replaces the model's.
pub fn chat_template(arguments: &ModelArgs) -> Result<Option<String>> {
    let is_source = |text: &str| text.contains(['{', '\n']) && !Path::new(text).exists();
    let source = match (&arguments.chat_template_text, &arguments.chat_template) {
        (Some(text), _) => text.clone(),
        (None, Some(text)) if is_source(text) => text.clone(),
        (None, Some(file)) => read_text_file(Path::new(file)).context("--chat-template")?,
        (None, None) => return Ok(None),
    };
    let source = source.trim_start_matches('\u{feff}');
    ensure!(!source.trim().is_empty(), "the chat template is empty");
    Ok(Some(source.to_owned()))
}

pub async fn request_defaults(
    files: &ModelFiles,
    plan: &Plan,
    text: &TextProcessor,
    arguments: &ServeArgs,
) -> Result<RequestDefaults> {
    let (overrides, kwargs) =
        (merged(&arguments.override_generation_config), merged(&arguments.default_chat_template_kwargs));
    if plan.task() != Task::Generate {
        ensure!(overrides.is_empty(), "--override-generation-config is for a model that generates");
        return RequestDefaults::new(&Value::Null, overrides, kwargs);
    }
    let config = match arguments.generation_config.as_str() {
        "auto" => files.json(GENERATION_CONFIG).await?,
        "vllm" => Value::Null,
        folder => read_object(&Path::new(folder).join(GENERATION_CONFIG)).context("--generation-config")?.into(),
    };
    if !plan.model().is_encoder_decoder() {
        return RequestDefaults::new(&config, overrides, kwargs);
    }
    // Checkpoints from before generation_config.json have its fields in config.json.
    let (own, of_model) = (files.json(GENERATION_CONFIG).await?, files.json("config.json").await?);
    let config = if config.is_null() && arguments.generation_config == "auto" { &of_model } else { &config };
    // The decoder cannot start without this, whichever defaults are chosen.
    let starts = [config, &own, &of_model].map(|file| [&file["decoder_start_token_id"], &file["bos_token_id"]]);
    let start = starts.into_iter().flatten().find(|token| !token.is_null());
    let mut config = config.as_object().cloned().unwrap_or_default();
    config.extend(start.map(|token| ("decoder_start_token_id".into(), token.clone())));
    RequestDefaults::of_encoder_decoder(config, overrides, kwargs, text)
}

fn read_object(path: &Path) -> Result<JsonObject> {
    serde_json::from_str(&read_text_file(path)?).with_context(|| format!("{} is not a JSON object", path.display()))
}
