//! The value of `shardwright serve --plan`.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use shardwright_planner::{KvCacheDtype, LoraConfig, PLAN_VERSION, Quantization, Request, SpeculativeConfig, Task};

/// The sizes that the operator chose. None is left to the runtime, so all replicas of a model agree.
///
/// `Display` writes its JSON, and `FromStr` reads and checks it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct PlanDocument {
    /// The operator's [`PLAN_VERSION`].
    pub version: u32,
    /// Absent for `generate`, so that a runtime from before this field still takes the document.
    #[serde(default, skip_serializing_if = "generates")]
    pub task: Task,
    /// The tensor-parallel size.
    pub shards: u32,
    /// Absent on the CPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_fraction: Option<f64>,
    pub max_context_tokens: u64,
    pub min_concurrent_sequences: u64,
    pub max_batch_tokens: u64,
    pub max_batch_sequences: u64,
    #[serde(default, deserialize_with = "by_name", skip_serializing_if = "Option::is_none")]
    pub quantization: Option<Quantization>,
    #[serde(default, deserialize_with = "by_name", skip_serializing_if = "Option::is_none")]
    pub kv_cache_dtype: Option<KvCacheDtype>,
    /// These two come together. Without them, the server takes no LoRA adapters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_loras: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_lora_rank: Option<u32>,
    /// A draft model is named by `--draft-model` and `--draft-revision`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub speculation: Option<SpeculativeConfig>,
}

/// A variable that starts with this is for fetching the draft model: `SHARDWRIGHT_DRAFT_HF_TOKEN` then takes the place of
/// `HF_TOKEN`, and so on. An empty one counts as unset.
pub const DRAFT_VARIABLE_PREFIX: &str = "SHARDWRIGHT_DRAFT_";
/// If a draft has the first of a pair for itself, it does not inherit the model's second, which would go to the wrong place.
pub const DRAFT_VARIABLE_PAIRS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"), ("HF_ENDPOINT", "HF_TOKEN")];

#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    #[error("plan version {0} is unknown to this runtime, which runs version 1 up to version {PLAN_VERSION}")]
    UnknownVersion(u32),
    #[error("the plan document cannot be read: {0}")]
    Malformed(serde_json::Error),
}

/// Older versions are accepted: whatever fitted under their sizing rules still fits.
pub fn check_plan_version(version: u32) -> Result<(), PlanError> {
    if (1..=PLAN_VERSION).contains(&version) { Ok(()) } else { Err(PlanError::UnknownVersion(version)) }
}

impl PlanDocument {
    pub fn lora(&self) -> Option<LoraConfig> {
        Some(LoraConfig::new(self.max_loras?, self.max_lora_rank?))
    }

    /// The request for which the planner gives the operator's layout again, once the model has [`Self::task`],
    /// [`Self::lora`] and [`Self::speculation`].
    pub fn request(&self) -> Request {
        Request {
            shards: Some(self.shards),
            memory_fraction: self.memory_fraction,
            max_context_tokens: Some(self.max_context_tokens),
            min_concurrent_sequences: Some(self.min_concurrent_sequences),
            max_batch_tokens: Some(self.max_batch_tokens),
            max_batch_sequences: Some(self.max_batch_sequences),
            quantization: self.quantization,
            kv_cache_dtype: self.kv_cache_dtype.unwrap_or_default(),
        }
    }
}

impl FromStr for PlanDocument {
    type Err = PlanError;

    fn from_str(json: &str) -> Result<Self, PlanError> {
        #[derive(Deserialize)]
        #[serde(expecting = "a JSON object")]
        struct Versioned {
            version: u32,
        }
        // The version comes first: a later one may have new fields, and the error should name the real cause.
        let Versioned { version } = serde_json::from_str(json).map_err(PlanError::Malformed)?;
        check_plan_version(version)?;
        let document: Self = serde_json::from_str(json).map_err(PlanError::Malformed)?;
        if document.max_loras.is_some() != document.max_lora_rank.is_some() {
            return Err(PlanError::Malformed(Error::custom("`maxLoras` and `maxLoraRank` must come together")));
        }
        Ok(document)
    }
}

impl Display for PlanDocument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}

fn generates(task: &Task) -> bool {
    *task == Task::Generate
}

/// Reads a format by the name that its flag takes.
fn by_name<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(deserializer: D) -> Result<Option<T>, D::Error> {
    let parse = |name: String| name.parse().map_err(|why| D::Error::custom(format!("unknown format `{name}`: {why}")));
    Option::<String>::deserialize(deserializer)?.map(parse).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    const JSON: &str = r#"{"version":2,"shards":4,"memoryFraction":0.8,"maxContextTokens":4096,"minConcurrentSequences":3,"maxBatchTokens":512,"maxBatchSequences":16,"quantization":"int4","kvCacheDtype":"fp8"}"#;

    #[test]
    fn every_field_reaches_the_request_and_is_written_back() {
        let document: PlanDocument = JSON.parse().unwrap();
        let request = Request {
            shards: Some(4),
            memory_fraction: Some(0.8),
            max_context_tokens: Some(4096),
            min_concurrent_sequences: Some(3),
            max_batch_tokens: Some(512),
            max_batch_sequences: Some(16),
            quantization: Some(Quantization::Int4),
            kv_cache_dtype: KvCacheDtype::Fp8,
        };
        assert_eq!((document.request(), document.to_string().as_str()), (request, JSON));
    }

    #[test]
    fn a_task_other_than_generate_is_written() {
        let json = JSON.replace(r#""shards""#, r#""task":"rerank","shards""#);
        let document: PlanDocument = json.parse().unwrap();
        assert_eq!((document.task, document.to_string()), (Task::Rerank, json));
        assert_eq!(JSON.parse::<PlanDocument>().unwrap().task, Task::Generate);
    }

    #[test]
    fn room_for_adapters_is_written_only_if_there_is_any() {
        let json = JSON.replace('}', r#","maxLoras":3,"maxLoraRank":24}"#);
        let document: PlanDocument = json.parse().unwrap();
        assert_eq!((document.lora(), document.to_string()), (Some(LoraConfig::new(3, 24)), json));
        assert_eq!(JSON.parse::<PlanDocument>().unwrap().lora(), None);
    }

    #[test]
    fn speculation_is_written_only_if_it_is_asked_for() {
        let json = JSON.replace('}', r#","speculation":{"method":"eagle3","numSpeculativeTokens":3}}"#);
        let document: PlanDocument = json.parse().unwrap();
        let expected = SpeculativeConfig::new(shardwright_planner::SpeculativeMethod::Eagle3, 3);
        assert_eq!((document.speculation, document.to_string()), (Some(expected), json));
    }

    #[test]
    fn what_is_wrong_is_named() {
        for (from, to, cause) in [
            (r#""version":2"#, r#""version":999,"nodes":2"#, "plan version 999 is unknown"),
            (r#""version":2"#, r#""version":0"#, "plan version 0 is unknown"),
            (r#""version":2,"#, "", "missing field `version`"),
            (r#""shards":4"#, r#""shards":4,"nodes":2"#, "unknown field `nodes`"),
            (r#""shards":4,"#, "", "missing field `shards`"),
            (r#""shards":4"#, r#""shards":4,"task":"classify""#, "`classify`"),
            (r#""shards":4"#, r#""shards":4,"maxLoras":2"#, "must come together"),
            ("int4", "int3", "unknown format `int3`"),
            ("}", "", "EOF"),
        ] {
            let error = JSON.replace(from, to).parse::<PlanDocument>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
