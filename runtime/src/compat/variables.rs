//! The environment variables of vLLM and TGI, as the flags that they stand for.

use std::collections::HashMap;
use std::ffi::OsString;
use std::net::IpAddr;

use super::words::Setting;

pub type Environment = HashMap<OsString, OsString>;

pub const MODEL_ID: &str = "MODEL_ID";
pub const KEYS: [&str; 3] = shardwright_protocol::KEY_VARIABLES;

/// Each of TGI's flags is also a variable, with its name in capitals.
const TGI: &str = "MODEL_ID NUM_SHARD SHARDED QUANTIZE SPECULATE KV_CACHE_DTYPE TRUST_REMOTE_CODE CUDA_GRAPHS \
    CUDA_MEMORY_FRACTION MAX_TOTAL_TOKENS MAX_INPUT_TOKENS MAX_INPUT_LENGTH MAX_BATCH_PREFILL_TOKENS \
    MAX_BATCH_TOTAL_TOKENS MAX_WAITING_TOKENS WAITING_SERVED_RATIO MAX_BEST_OF MAX_STOP_SEQUENCES MAX_TOP_N_TOKENS \
    MAX_CLIENT_BATCH_SIZE VALIDATION_WORKERS HUGGINGFACE_HUB_CACHE WEIGHTS_CACHE_OVERRIDE DISABLE_CUSTOM_KERNELS \
    ROPE_SCALING ROPE_FACTOR WATERMARK_GAMMA WATERMARK_DELTA TOKENIZER_CONFIG_PATH DISABLE_GRAMMAR_SUPPORT \
    LORA_ADAPTERS ENABLE_PREFILL_LOGPROBS";

/// Other programs use these names too, so they count only if the model is named in TGI's way.
const TGI_COMMON_NAMES: &str = "PORT HOSTNAME REVISION DTYPE MAX_BATCH_SIZE MAX_CONCURRENT_REQUESTS JSON_OUTPUT \
    LOG_LEVEL CORS_ALLOW_ORIGIN OTLP_ENDPOINT PROMETHEUS_PORT PAYLOAD_LIMIT USAGE_STATS NGROK \
    GRACEFUL_TERMINATION_TIMEOUT";

const OTHERS: [(&str, &str); 2] = [("HUGGING_FACE_HUB_TOKEN", "--hf-token"), ("VLLM_LOGGING_LEVEL", "--log-level")];

/// Theirs, and ours that wins over it.
const OVERRIDDEN: [(&str, &str); 4] = [
    ("HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE"),
    ("HUGGING_FACE_HUB_TOKEN", "HF_TOKEN"),
    ("JSON_OUTPUT", "SHARDWRIGHT_LOG_FORMAT"),
    ("CUDA_GRAPHS", "SHARDWRIGHT_ENFORCE_EAGER"),
];

/// All but the keys.
pub fn settings(environment: &Environment, with_common_names: bool) -> Vec<Setting> {
    let tgi = TGI.split(' ').chain(TGI_COMMON_NAMES.split(' ').filter(|_| with_common_names));
    let flags = tgi.map(|name| (name, format!("--{}", name.to_lowercase())));
    let flags = flags.chain(OTHERS.map(|(name, flag)| (name, flag.to_owned())));
    let setting = |(name, flag): (&str, String)| {
        let values = vec![value(environment, name)?.clone()];
        Some(Setting { origin: format!("the variable {name}"), ..Setting::new(&flag, values) })
    };
    flags.filter_map(setting).collect()
}

#[cfg(test)]
pub fn names() -> impl Iterator<Item = &'static str> {
    TGI.split(' ').chain(TGI_COMMON_NAMES.split(' ')).chain(OTHERS.map(|(name, _)| name))
}

/// The value, if it is meant for a server.
pub fn value<'a>(environment: &'a Environment, name: &str) -> Option<&'a OsString> {
    let get = |name: &str| environment.get(&OsString::from(name)).filter(|value| !value.is_empty());
    let text = get(name)?.to_string_lossy();
    let is_overridden = OVERRIDDEN.iter().any(|(theirs, ours)| *theirs == name && get(ours).is_some());
    // Kubernetes sets NAME_PORT for each Service, and HOSTNAME to the pod's name.
    let is_from_kubernetes = text.starts_with("tcp://") || (name == "HOSTNAME" && text.parse::<IpAddr>().is_err());
    get(name).filter(|_| !is_overridden && !is_from_kubernetes)
}
