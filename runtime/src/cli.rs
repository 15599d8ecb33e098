//! Our own flags. `compat` translates those of vLLM and TGI into them.

use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Args, Parser, ValueEnum};
use shardwright_api::ApiConfig;
use shardwright_loader::HubOptions;
use shardwright_planner::{KvCacheDtype, LoraConfig, ModelConfig, Quantization, Request, SpeculativeConfig, Task};
use shardwright_protocol::PlanDocument;
use shardwright_text::{ReasoningFormat, ToolFormat};
use shardwright_worker::startup::{CollectiveChoice, DeviceChoice, HostConfig, MatmulChoice};

use crate::lora_args::LoraArgs;
use crate::nodes::NodeArgs;
use crate::speculation_args::SpeculationArgs;
use crate::values::{self, JsonObject, Origins};

const DEFAULT_PORT: u16 = 8000;
const OTHER_SERVERS: &str =
    "The common flags and variables of vLLM and TGI work too, such as --tensor-parallel-size and --model-id.";

const OF_A_MEMBER: [&str; 3] = ["node_rank", "master_addr", "master_port"];

/// The flags that `--plan` stands for.
const REPLACED_BY_PLAN: [&str; 19] = [
    "speculation",
    "num_speculative_tokens",
    "speculative_config",
    "speculate",
    "enable_lora",
    "max_loras",
    "max_lora_rank",
    "max_nodes",
    "task",
    "pooling",
    "plan_version",
    "shards",
    "memory_fraction",
    "max_context",
    "min_concurrent_sequences",
    "max_batch_tokens",
    "max_batch_sequences",
    "quantization",
    "kv_cache_dtype",
];

#[derive(Parser)]
#[command(name = "shardwright", version, about)]
pub enum Command {
    /// Say whether a model fits a node's GPUs, and how. Exits 0 if it fits, 3 if not, 2 on bad input
    Plan(Box<PlanArgs>),
    /// Serve a model over the OpenAI API
    Serve(Box<ServeArgs>),
    /// Measure the speed of any OpenAI-compatible server
    Bench(shardwright_bench::Arguments),
    /// Check that NVRTC, cuBLAS and NCCL load and the kernels compile. Needs no GPU
    Libraries,
    /// Run by the server, to compile a grammar within limits
    #[command(name = shardwright_text::TRIAL_COMMAND, hide = true)]
    GrammarTrial { limits: String },
}

#[derive(Args)]
#[command(args_override_self = true, after_help = OTHER_SERVERS)]
// A command line of vLLM's may have these. They change no plan.
#[command(mut_args = |flag| if OF_A_MEMBER.contains(&flag.get_id().as_str()) { flag.hide(true) } else { flag })]
pub struct PlanArgs {
    /// A hub id, a folder, or an s3:// or oci:// URI; only its configuration is read
    pub model: String,
    /// A short name such as A10G or H100, or a node's nvidia.com/gpu.product label
    #[arg(long, value_name = "NAME")]
    pub gpu_type: String,
    /// One GPU's memory, as in the label nvidia.com/gpu.memory [default: known for common types]
    #[arg(long, value_name = "MIB")]
    pub gpu_memory: Option<NonZeroU64>,
    /// The GPUs in one node
    #[arg(long, value_name = "N")]
    pub gpus_per_node: NonZeroU32,
    #[arg(long, value_enum, default_value_t)]
    pub output: Output,
    #[command(flatten)]
    pub loading: ModelArgs,
    #[command(flatten)]
    pub sizing: Sizing,
    #[command(flatten)]
    pub lora: LoraArgs,
    #[command(flatten)]
    pub nodes: NodeArgs,
    #[command(flatten)]
    pub speculation: SpeculationArgs,
}

#[derive(Args)]
#[command(args_override_self = true, after_help = OTHER_SERVERS)]
pub struct ServeArgs {
    /// A hub id, a folder, or an s3:// or oci:// URI
    pub model: String,
    #[arg(long, value_enum, default_value_t)]
    pub device: DeviceChoice,
    /// Compute threads on the CPU, shared among the shards [default: the cores that are allowed]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// How GPUs sum their results, and pass them to the next node
    #[arg(long, value_enum, default_value_t)]
    pub collective: CollectiveChoice,
    /// What multiplies batches of up to 16 tokens on a GPU, or 256 by quantised weights. Pinning it turns FP8
    /// products off, unless SHARDWRIGHT_FP8_PRODUCTS is `always`
    #[arg(long, value_enum, default_value_t)]
    pub matmul: MatmulChoice,
    /// Launch each kernel by itself, with no CUDA graphs: slower, but it narrows down a fault
    #[arg(long, env = "SHARDWRIGHT_ENFORCE_EAGER", value_parser = BoolishValueParser::new())]
    pub enforce_eager: bool,
    /// Start no kernel before the last has ended, as is otherwise done from sm_90 (programmatic dependent launch)
    #[arg(long, env = "SHARDWRIGHT_DISABLE_LAUNCH_OVERLAP", value_parser = BoolishValueParser::new())]
    pub disable_launch_overlap: bool,
    /// Serve nonsense from random weights, to measure speed without downloading the real ones
    #[arg(long)]
    pub random_weights: bool,
    /// `0.0.0.0` is every IPv4 address, and `::` every address of both families
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// A worker listens only if this is given, and then for the probes and /metrics [default: 8000]
    #[arg(long)]
    pub port: Option<u16>,
    /// A name that requests may give as `model`; there can be several [default: MODEL]
    #[arg(long, value_name = "NAME")]
    pub served_model_name: Vec<String>,
    /// Demanded as a bearer token on all routes but the probes, /metrics and /adapters; of several, any will do
    #[arg(long, value_name = "KEY", env = "SHARDWRIGHT_API_KEY", hide_env_values = true)]
    pub api_key: Vec<String>,
    /// A file with one key on each line, in place of --api-key. A change takes effect within a second
    #[arg(long, value_name = "FILE", env = "SHARDWRIGHT_API_KEY_FILE")]
    pub api_key_file: Option<PathBuf>,
    /// Origins whose pages may call the API (CORS), or `*` for any; a JSON list works too
    #[arg(long, value_name = "ORIGIN", value_parser = values::origins)]
    pub allowed_origins: Vec<Origins>,
    #[arg(long, value_enum, env = "SHARDWRIGHT_LOG_FORMAT", default_value_t)]
    pub log_format: LogFormat,
    /// Requests accepted beyond a full batch; any more get 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub max_queued_requests: u32,
    /// How the model writes tool calls [default: as its chat template does]
    #[arg(long, value_enum, value_name = "FORMAT")]
    pub tool_call_parser: Option<ToolFormat>,
    /// How the model marks its reasoning [default: as its chat template does]
    #[arg(long, value_enum, value_name = "FORMAT")]
    pub reasoning_parser: Option<ReasoningFormat>,
    /// Variables for the chat template, which a request's `chat_template_kwargs` override
    #[arg(long, value_name = "JSON", value_parser = values::json_object)]
    pub default_chat_template_kwargs: Vec<JsonObject>,
    /// Whose generation_config.json gives the sampling defaults: the model's, none, or a folder's
    #[arg(long, value_name = "auto|vllm|FOLDER", default_value = "auto")]
    pub generation_config: String,
    /// Sampling defaults that replace those of --generation-config, such as {"temperature": 0.5}
    #[arg(long, value_name = "JSON", value_parser = values::json_object)]
    pub override_generation_config: Vec<JsonObject>,
    /// How long a client may take to send its headers or its body, or go without reading its reply
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    pub client_timeout: NonZeroU32,
    /// How long requests may take to finish after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 25)]
    pub drain_timeout: u32,
    /// How long the ranks may go without progress before the server exits. Another node may be silent for half of it
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    pub stall_timeout: NonZeroU32,
    /// A file that gets the cause of a failure, for Kubernetes to report: as JSON with --plan, and otherwise as text
    #[arg(long, value_name = "FILE")]
    pub termination_log: Option<PathBuf>,
    /// The operator's plan document, in place of the sizing flags
    #[arg(long, value_name = "JSON", conflicts_with_all = REPLACED_BY_PLAN)]
    pub plan: Option<String>,
    /// The version of the sizing rules by which the other flags were chosen; an unknown one is refused
    #[arg(long, value_name = "N")]
    pub plan_version: Option<u32>,
    #[command(flatten)]
    pub loading: ModelArgs,
    #[command(flatten)]
    pub sizing: Sizing,
    #[command(flatten)]
    pub lora: LoraArgs,
    #[command(flatten)]
    pub nodes: NodeArgs,
    #[command(flatten)]
    pub speculation: SpeculationArgs,
    /// Draft all the tokens that are allowed in every step, whether or not that pays: for tests and measurements
    #[arg(long)]
    pub always_speculate: bool,
}

impl ServeArgs {
    pub fn api_config(&self) -> ApiConfig {
        let names = Some(self.served_model_name.clone()).filter(|names| !names.is_empty());
        ApiConfig {
            model_names: names.unwrap_or_else(|| vec![self.model.clone()]),
            api_keys: self.api_key.clone(),
            api_key_file: self.api_key_file.clone(),
            allowed_origins: self.allowed_origins.iter().flat_map(|origins| origins.0.clone()).collect(),
            client_timeout: Duration::from_secs(self.client_timeout.get().into()),
        }
    }

    /// Workers may share a machine with their leader.
    pub fn http_port(&self) -> Option<u16> {
        self.port.or((self.nodes.node_rank == 0).then_some(DEFAULT_PORT))
    }

    pub fn host_config(&self) -> HostConfig {
        let Self { device, threads, collective, matmul, enforce_eager, disable_launch_overlap, .. } = *self;
        HostConfig { device, threads, collective, matmul, enforce_eager, disable_launch_overlap }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// The hub's branch, tag or commit [default: main]; for a URI, the sha256: commit that /info gave
    #[arg(long)]
    pub revision: Option<String>,
    /// The cache for downloads [default: HF_HUB_CACHE, or `hub` in HF_HOME; for a URI, ~/.cache/shardwright/models]
    #[arg(long, value_name = "FOLDER")]
    pub download_dir: Option<PathBuf>,
    /// vLLM's form of HF_TOKEN. It is hidden because other users can read a command line.
    #[arg(long, value_name = "TOKEN", hide = true)]
    pub hf_token: Option<String>,
    /// The 16-bit format of the weights and the KV cache; `auto` is the checkpoint's
    #[arg(long, value_enum, default_value_t)]
    pub dtype: DtypeChoice,
    /// The format that the checkpoint must have. This is what `--quantization awq` means to vLLM and TGI.
    #[arg(long, hide = true)]
    pub quant_method: Option<String>,
    /// A Jinja chat template in place of the model's: a file, or the template itself
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<String>,
    /// The operator's form of --chat-template, which is never taken for the name of a file.
    #[arg(long, hide = true, conflicts_with = "chat_template")]
    pub chat_template_text: Option<String>,
}

impl ModelArgs {
    pub fn hub_options(&self) -> HubOptions {
        HubOptions {
            revision: self.revision.clone(),
            cache_folder: self.download_dir.clone(),
            token: self.hf_token.clone(),
            ..HubOptions::default()
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sizing")]
pub struct Sizing {
    /// What the model is served for [default: the checkpoint's]
    #[arg(long, value_name = "generate|embed|rerank")]
    pub task: Option<Task>,
    /// vLLM's `--runner pooling`: a reranker reranks, and any other model embeds.
    #[arg(long, hide = true)]
    pub pooling: bool,
    /// The tensor-parallel size: GPUs of each node to split the model over [default: the fewest that fit]
    #[arg(long, value_name = "N", visible_alias = "num-shard")]
    pub shards: Option<u32>,
    /// Caps all that the process holds on each GPU [default: 0.9]
    #[arg(long, value_name = "FRACTION", visible_alias = "cuda-memory-fraction")]
    pub memory_fraction: Option<f64>,
    /// Prompt and output together, or with an encoder each by itself [default: the longest that fits; on the CPU at most 8192]
    #[arg(long, value_name = "TOKENS", value_parser = values::token_count)]
    pub max_context: Option<u64>,
    /// Full-length sequences that the KV cache must hold at once [default: 1]
    #[arg(long, value_name = "N")]
    pub min_concurrent_sequences: Option<u64>,
    /// Tokens in one step [default: 2048, or up to 8192 with experts; on the CPU 256]
    #[arg(long, value_name = "TOKENS", value_parser = values::token_count)]
    pub max_batch_tokens: Option<u64>,
    /// Sequences in one step, at most its tokens [default: 256, or what fits of a hybrid's states; on the CPU 32]
    #[arg(long, value_name = "N")]
    pub max_batch_sequences: Option<u64>,
    /// Quantise a 16-bit checkpoint while it loads [default: keep the checkpoint's precision]
    #[arg(long, value_name = "int8|int4")]
    pub quantization: Option<Quantization>,
    /// The format of the KV cache: the model's 16 bits, or 8
    #[arg(long, value_name = "auto|fp8", default_value_t)]
    pub kv_cache_dtype: KvCacheDtype,
    /// These two are the plan document's.
    #[arg(skip)]
    pub lora: Option<LoraConfig>,
    #[arg(skip)]
    pub speculation: Option<SpeculativeConfig>,
}

impl Sizing {
    /// The flags that `document` stands for.
    pub fn new(document: &PlanDocument) -> Self {
        let request = document.request();
        Self {
            task: Some(document.task),
            pooling: false,
            shards: request.shards,
            memory_fraction: request.memory_fraction,
            max_context: request.max_context_tokens,
            min_concurrent_sequences: request.min_concurrent_sequences,
            max_batch_tokens: request.max_batch_tokens,
            max_batch_sequences: request.max_batch_sequences,
            quantization: request.quantization,
            kv_cache_dtype: request.kv_cache_dtype,
            lora: document.lora(),
            speculation: document.speculation,
        }
    }

    pub fn task_of(&self, model: &ModelConfig) -> Task {
        self.task.unwrap_or(if self.pooling && model.task == Task::Generate { Task::Embed } else { model.task })
    }

    pub fn request(&self) -> Request {
        Request {
            shards: self.shards,
            memory_fraction: self.memory_fraction,
            max_context_tokens: self.max_context,
            min_concurrent_sequences: self.min_concurrent_sequences,
            max_batch_tokens: self.max_batch_tokens,
            max_batch_sequences: self.max_batch_sequences,
            quantization: self.quantization,
            kv_cache_dtype: self.kv_cache_dtype,
        }
    }
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum DtypeChoice {
    #[default]
    Auto,
    Bfloat16,
    #[value(alias = "half")]
    Float16,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum Output {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum LogFormat {
    /// Text on a terminal, and otherwise JSON
    #[default]
    Auto,
    Text,
    Json,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_worker_has_no_default_port() {
        for (flags, port) in [("", Some(8000)), ("--node-rank 1", None), ("--node-rank 1 --port 80", Some(80))] {
            let line = format!("shardwright serve model {flags}");
            let Command::Serve(serve) = Command::parse_from(line.split_whitespace()) else { panic!("{line}") };
            assert_eq!(serve.http_port(), port, "{line}");
        }
    }
}
