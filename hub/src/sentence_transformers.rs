//! Reads how sentence-transformers pools a model's output, and adds that to config.json as `pooler_config`, so that the
//! planner still needs only one file.
//!
//! ```json
//! "pooler_config": {"pooling_type": "MEAN", "normalize": true, "max_seq_length": 256}
//! ```
//!
//! A module or an option that we lack is described in `pooling_type`, where the planner refuses it.

use serde_json::{Map, Value};

use crate::names::is_relative_path;

const POOLER_CONFIG: &str = "pooler_config";
const MODULES: &str = "modules.json";
const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
/// Early versions of the library named that file after the model's family.
const OLD_TRANSFORMER_CONFIGS: [&str; 2] = ["sentence_roberta_config.json", "sentence_xlm-roberta_config.json"];
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const LIBRARY_CONFIG: &str = "config_sentence_transformers.json";

/// Older versions of the library save a flag for each mode, in place of `pooling_mode`.
const MODE_FLAGS: [(&str, &str); 6] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
    ("pooling_mode_lasttoken", "lasttoken"),
];
/// Options of the Transformer module that change its tokens or its config.
const UNSUPPORTED_OPTIONS: [&str; 5] =
    ["config_args", "config_kwargs", "tokenizer_args", "processor_kwargs", "processing_kwargs"];
const MAX_DESCRIPTION_CHARS: usize = 100;

#[derive(Debug, thiserror::Error)]
#[error("{file} cannot be used: {cause}")]
pub struct InvalidFile {
    file: String,
    cause: String,
}

/// `config`, the text of config.json, with a `pooler_config`. `read` gives the text of another file of the same model,
/// or `None` if there is no such file. It is asked for modules.json first, and for nothing more if that is absent.
///
/// The text is unchanged if the model has no modules.json, or if the library runs it as a language model. So is one
/// that has a `pooler_config` already, or is not a JSON object, which the planner reports.
pub async fn with_pooler_config<E, F>(config: String, read: impl Fn(String) -> F) -> Result<String, E>
where
    E: From<InvalidFile>,
    F: Future<Output = Result<Option<String>, E>>,
{
    let Ok(Value::Object(mut fields)) = parse("config.json", &config) else { return Ok(config) };
    if fields.get(POOLER_CONFIG).is_some_and(|own| !own.is_null()) {
        return Ok(config);
    }
    let Some(modules) = read(MODULES.to_owned()).await? else { return Ok(config) };
    let modules = parse_modules(&modules)?;
    let transformer = transformer_config(&read).await?;
    if transformer["transformer_task"] == "text-generation" {
        return Ok(config);
    }
    let tokenizer = read_object(&read, TOKENIZER_CONFIG).await?;
    let library = read_object(&read, LIBRARY_CONFIG).await?;

    let mut pooler = Map::new();
    let unsupported = unsupported_module(&modules).or_else(|| unsupported_option(&transformer));
    if let Some(description) = unsupported {
        pooler.insert("pooling_type".into(), shortened(&description));
    } else if let Some(pooling) = modules.iter().find(|module| module.class == "Pooling") {
        let file = pooling.config_file()?;
        let pooling_type = pooling_type(&file, &read_object(&read, &file).await?, &library)?;
        pooler.insert("pooling_type".into(), shortened(&pooling_type));
        pooler.insert("normalize".into(), modules.iter().any(|module| module.class == "Normalize").into());
    } else if transformer["transformer_task"] != "sequence-classification" {
        pooler.insert("pooling_type".into(), "no Pooling module".into());
    }
    if let Some(length) = max_seq_length(&transformer, &tokenizer, &fields)? {
        pooler.insert("max_seq_length".into(), length.into());
    }
    if pooler.is_empty() {
        return Ok(config);
    }
    fields.insert(POOLER_CONFIG.into(), pooler.into());
    Ok(Value::Object(fields).to_string())
}

/// The Transformer module's config, or null if there is none.
pub async fn transformer_config<E, F>(read: &impl Fn(String) -> F) -> Result<Value, E>
where
    E: From<InvalidFile>,
    F: Future<Output = Result<Option<String>, E>>,
{
    let mut config = read_object(read, TRANSFORMER_CONFIG).await?;
    for file in OLD_TRANSFORMER_CONFIGS {
        if config.is_null() {
            config = read_object(read, file).await?;
        }
    }
    Ok(config)
}

/// An entry of modules.json.
struct Module {
    /// The bare name of one of the library's classes, which move between its versions. Any other keeps its full path.
    class: String,
    folder: String,
}

impl Module {
    fn config_file(&self) -> Result<String, InvalidFile> {
        let file = format!("{}/config.json", self.folder);
        if !is_relative_path(&file) {
            return Err(invalid(MODULES, format!("the {} module's path is not a folder of the model", self.class)));
        }
        Ok(file)
    }
}

fn parse_modules(text: &str) -> Result<Vec<Module>, InvalidFile> {
    let module = |entry: &Value| {
        let (class, folder) = (entry["type"].as_str()?, entry["path"].as_str()?);
        let own = class.strip_prefix("sentence_transformers.").and_then(|path| path.rsplit('.').next());
        let parts: Vec<_> = folder.trim_end_matches('/').split('/').filter(|&part| part != ".").collect();
        Some(Module { class: own.unwrap_or(class).to_owned(), folder: parts.join("/") })
    };
    let modules = parse(MODULES, text)?.as_array().and_then(|entries| entries.iter().map(module).collect());
    modules.ok_or_else(|| invalid(MODULES, "it is not a list of modules, each with a type and a path"))
}

/// We run a Transformer, a Pooling and a Normalize module, in that order. Dropout does nothing at inference.
fn unsupported_module(modules: &[Module]) -> Option<String> {
    let modules = modules.iter().filter(|module| module.class != "Dropout");
    let mut expected = ["Transformer", "Pooling", "Normalize"].into_iter();
    for Module { class, folder } in modules {
        if expected.next() != Some(class) {
            return Some(format!("a {class} module"));
        }
        if class == "Transformer" && !folder.is_empty() {
            return Some("a Transformer module in a subfolder".to_owned());
        }
    }
    None
}

fn unsupported_option(transformer: &Value) -> Option<String> {
    let is_set = |name: &&str| transformer[name].as_object().is_some_and(|options| !options.is_empty());
    if let Some(name) = UNSUPPORTED_OPTIONS.into_iter().find(is_set) {
        return Some(format!("{name} in {TRANSFORMER_CONFIG}"));
    }
    transformer["modality_config"].get("message").map(|_| "a chat template around each input".to_owned())
}

/// vLLM's name for the mode that `pooling`, the Pooling module's config, chooses.
fn pooling_type(file: &str, pooling: &Value, library: &Value) -> Result<String, InvalidFile> {
    if pooling.is_null() {
        return Err(invalid(MODULES, format!("it lists a Pooling module, but there is no {file}")));
    }
    let default_prompt = library["default_prompt_name"].as_str().and_then(|name| library["prompts"][name].as_str());
    if pooling["include_prompt"] == false && default_prompt.is_some_and(|prompt| !prompt.is_empty()) {
        return Ok("pooling that leaves out a default prompt".to_owned());
    }
    let modes: Option<Vec<&str>> = match &pooling["pooling_mode"] {
        Value::Null => {
            let is_flag = |value: &Value| value.is_boolean() || value.is_null();
            if let Some((flag, _)) = MODE_FLAGS.iter().find(|(flag, _)| !is_flag(&pooling[flag])) {
                return Err(invalid(file, format!("{flag} is neither true nor false")));
            }
            Some(MODE_FLAGS.iter().filter(|(flag, _)| pooling[flag] == true).map(|&(_, mode)| mode).collect())
        }
        Value::Array(modes) => modes.iter().map(Value::as_str).collect(),
        mode => mode.as_str().map(|mode| vec![mode]),
    };
    let modes = modes.ok_or_else(|| invalid(file, "pooling_mode is neither a name nor a list of names"))?;
    Ok(match modes.join(" and ").to_ascii_lowercase().as_str() {
        "cls" => "CLS".to_owned(),
        "max" => "MAX".to_owned(),
        "mean" | "" => "MEAN".to_owned(),
        "lasttoken" => "LAST".to_owned(),
        other => format!("{other} pooling"),
    })
}

/// Newer versions of the library save the limit as the tokenizer's, which counts only if it is below the model's own.
fn max_seq_length(
    transformer: &Value,
    tokenizer: &Value,
    config: &Map<String, Value>,
) -> Result<Option<u64>, InvalidFile> {
    match &transformer["max_seq_length"] {
        Value::Null => {
            let positions = config.get("max_position_embeddings").and_then(Value::as_u64).unwrap_or(u32::MAX.into());
            Ok(tokenizer["model_max_length"].as_u64().filter(|length| (1..positions).contains(length)))
        }
        length => match length.as_u64() {
            Some(length @ 1..) => Ok(Some(length)),
            _ => Err(invalid(TRANSFORMER_CONFIG, "max_seq_length is not a positive whole number")),
        },
    }
}

/// An object, or null if there is no such file.
async fn read_object<E, F>(read: &impl Fn(String) -> F, file: &str) -> Result<Value, E>
where
    E: From<InvalidFile>,
    F: Future<Output = Result<Option<String>, E>>,
{
    let Some(text) = read(file.to_owned()).await? else { return Ok(Value::Null) };
    Ok(Some(parse(file, &text)?).filter(Value::is_object).ok_or_else(|| invalid(file, "it is not a JSON object"))?)
}

fn parse(file: &str, text: &str) -> Result<Value, InvalidFile> {
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| invalid(file, format!("it is not valid JSON: {error}")))
}

/// A description quotes the model's files, and ends up in a status.
fn shortened(description: &str) -> Value {
    description.chars().take(MAX_DESCRIPTION_CHARS).collect::<String>().into()
}

fn invalid(file: &str, cause: impl Into<String>) -> InvalidFile {
    InvalidFile { file: file.to_owned(), cause: cause.into() }
}
