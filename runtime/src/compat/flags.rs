//! The flags of vLLM and TGI, and what becomes of each. The first rule that matches a flag and its value applies.

use Action::{Accept, Alias, Refuse, Set, Unset};

/// Stands for the positional argument.
pub const MODEL: &str = "MODEL";

#[derive(Clone, Copy)]
pub enum Action {
    /// Our flag gets the same value.
    Alias(&'static str),
    /// Our flag is set, to this value if it takes one.
    Set(&'static str, Option<&'static str>),
    /// Our flag goes back to its default.
    Unset(&'static str),
    /// Nothing changes, and the log gives this reason.
    Accept(&'static str),
    Refuse(&'static str),
}

pub struct Rule {
    /// Separated by spaces, as `values` are.
    names: &'static str,
    /// Unset, any value matches.
    values: Option<&'static str>,
    pub takes_value: bool,
    pub action: Action,
}

impl Rule {
    pub fn matches(&self, value: &str) -> bool {
        self.values.is_none_or(|values| values.split(' ').any(|known| known.eq_ignore_ascii_case(value)))
    }

    /// Whether it is for certain values only. The values of such a flag are never secret.
    pub fn lists_values(&self) -> bool {
        self.values.is_some()
    }

    /// The flag of ours that it changes.
    pub fn target(&self) -> Option<&'static str> {
        match self.action {
            Alias(target) | Set(target, _) | Unset(target) => Some(target),
            Accept(_) | Refuse(_) => None,
        }
    }
}

pub fn rules(flag: &str) -> impl Iterator<Item = &'static Rule> {
    RULES.iter().filter(move |rule| rule.names.split(' ').any(|name| name == flag))
}

#[cfg(test)]
pub fn names() -> impl Iterator<Item = &'static str> {
    RULES.iter().flat_map(|rule| rule.names.split(' '))
}

const fn switch(names: &'static str, action: Action) -> Rule {
    Rule { names, values: None, takes_value: false, action }
}

const fn option(names: &'static str, action: Action) -> Rule {
    Rule { names, values: None, takes_value: true, action }
}

const fn when(names: &'static str, values: &'static str, action: Action) -> Rule {
    Rule { names, values: Some(values), takes_value: true, action }
}

const QUANTIZATION: &str = "--quantization -q --quantize";
const ALWAYS: Action = Accept("that is always so");
const NO_MODEL_CODE: Action = Accept("no code of a model's is ever run");
const NO_TORCH: Action = Accept("it tunes PyTorch or its kernels, which are not used");
const TEXT_ONLY: Action = Accept("only text is served");
const ONE_PROCESS: Action = Accept("each node runs one process");
const REPLICAS: Action = Refuse("start more servers, or raise `replicas` in an InferenceModel");
const NO_TLS: Action = Refuse("the server speaks plain HTTP; end TLS at a proxy");
const EDIT_A_COPY: Action = Refuse("the model's own files are used; to change one, serve a copy from a folder");
const CACHE_SIZE: Action = Refuse("the KV cache takes what --memory-fraction leaves");
const REQUEST_LOG: Action = Accept("each request gets a line in the log, without its text; RUST_LOG filters the log");
const CORS: Action = Refuse("only the origins can be chosen, by --allowed-origins");

const RULES: &[Rule] = &[
    // The model and its files.
    option("--model --model-id", Alias(MODEL)),
    option("--huggingface-hub-cache", Alias("--download-dir")),
    when("--load-format", "dummy", Set("--random-weights", None)),
    when(
        "--load-format",
        "auto hf pt safetensors fastsafetensors runai_streamer",
        Accept("the format is found from the model's files"),
    ),
    option("--load-format", Refuse("only safetensors and pytorch_model.bin are read, from the hub or a folder")),
    switch("--trust-remote-code", NO_MODEL_CODE),
    option("--code-revision", NO_MODEL_CODE),
    when("--tokenizer-mode --config-format", "auto hf", ALWAYS),
    option("--tokenizer-mode --config-format", Refuse("only transformers' formats are read")),
    option("--tokenizer --tokenizer-revision --tokenizer-config-path --hf-config-path", EDIT_A_COPY),
    option("--hf-overrides --rope-scaling --rope-factor --rope-theta --weights-cache-override", EDIT_A_COPY),
    switch("--disable-sliding-window --skip-tokenizer-init", EDIT_A_COPY),
    option("--ignore-patterns", Accept("only the files that serving needs are downloaded")),
    option("--safetensors-load-strategy --max-parallel-loading-workers", Accept("each shard reads its own weights")),
    when("--task", "auto", Unset("--task")),
    when("--task --runner", "generate", Set("--task", Some("generate"))),
    when("--task --convert", "embed embedding", Set("--task", Some("embed"))),
    when("--task", "rerank score", Set("--task", Some("rerank"))),
    when("--convert", "classify", Set("--task", Some("rerank"))),
    when("--runner", "pooling", Set("--pooling", None)),
    when("--task --runner --convert --model-impl", "auto generate none vllm", ALWAYS),
    option("--task --runner --convert", Refuse("the values of --task are generate, embed and rerank")),
    option("--pooler-config --override-pooler-config", EDIT_A_COPY),
    option("--model-impl", Refuse("the supported families are built in, and no other code is run")),
    switch("--language-model-only --skip-mm-profiling --disable-mm-preprocessor-cache", TEXT_ONLY),
    option("--limit-mm-per-prompt --mm-processor-cache-gb", TEXT_ONLY),
    option("--mm-processor-kwargs --allowed-local-media-path --allowed-media-domains", Refuse("only text is served")),
    // Precision.
    when("--dtype", "float float32", Refuse("weights are held in 16 bits or fewer; use auto, bfloat16 or float16")),
    when(QUANTIZATION, "int8 int4", Alias("--quantization")),
    when(QUANTIZATION, "eetq", Set("--quantization", Some("int8"))),
    when(QUANTIZATION, "none", Unset("--quantization")),
    when(QUANTIZATION, "awq awq_marlin auto_awq", Set("--quant-method", Some("awq"))),
    when(QUANTIZATION, "gptq gptq_marlin auto_gptq marlin", Set("--quant-method", Some("gptq"))),
    when(QUANTIZATION, "fp8 fbgemm_fp8 mxfp4 compressed-tensors", Alias("--quant-method")),
    when(QUANTIZATION, "modelopt modelopt_fp4 modelopt_mixed", Set("--quant-method", Some("modelopt"))),
    option(QUANTIZATION, Refuse("use int8 or int4, or a checkpoint in AWQ, GPTQ, FP8, FP4 or compressed-tensors")),
    when("--kv-cache-dtype", "fp8_e4m3 fp8_e4m3fn", Set("--kv-cache-dtype", Some("fp8"))),
    when("--kv-cache-dtype", "fp8_e5m2", Refuse("use fp8, which is E4M3")),
    when("--kv-cache-dtype", "float16 bfloat16", Refuse("use auto, which follows --dtype")),
    switch("--calculate-kv-scales", Refuse("the FP8 cache has no scales")),
    // Parallelism.
    option("--tensor-parallel-size -tp", Alias("--shards")),
    when("--sharded", "false", Set("--shards", Some("1"))),
    when("--sharded", "true", Accept("the model is split over the fewest GPUs that fit, or as --shards says")),
    option("--sharded", Refuse("it must be true or false")),
    when("--data-parallel-size -dp", "1", ALWAYS),
    when("--decode-context-parallel-size -dcp --prefill-context-parallel-size -pcp", "1", ALWAYS),
    option("-pp", Alias("--pipeline-parallel-size")),
    option("-n", Alias("--nnodes")),
    option("-r", Alias("--node-rank")),
    option("--data-parallel-size -dp --data-parallel-size-local --data-parallel-rank", REPLICAS),
    option("--data-parallel-address --data-parallel-rpc-port", REPLICAS),
    option("--decode-context-parallel-size -dcp --prefill-context-parallel-size -pcp", Refuse("use --shards")),
    switch("--enable-expert-parallel -ep --enable-eplb", Refuse("--shards splits each expert over the GPUs")),
    option("--distributed-executor-backend --shard-uds-path", ONE_PROCESS),
    option("--api-server-count --validation-workers", Accept("one process answers all requests, on several threads")),
    switch("--disable-custom-all-reduce", Accept("--collective chooses the all-reduce")),
    option("--device-ids", Refuse("set CUDA_VISIBLE_DEVICES")),
    // Memory and scheduling.
    option("--gpu-memory-utilization --device-memory-utilization", Alias("--memory-fraction")),
    when("--max-model-len", "auto -1", Unset("--max-context")),
    option("--max-model-len --max-total-tokens", Alias("--max-context")),
    option("--max-num-batched-tokens --max-batch-prefill-tokens", Alias("--max-batch-tokens")),
    option("--max-num-seqs --max-batch-size", Alias("--max-batch-sequences")),
    option("--max-num-queued-reqs --max-concurrent-requests", Alias("--max-queued-requests")),
    option("--max-input-tokens --max-input-length", Accept("a prompt may take all of --max-context but one token")),
    option("--max-batch-total-tokens", Accept("a batch may take all of the KV cache")),
    option("--kv-cache-memory-bytes --num-gpu-blocks-override", CACHE_SIZE),
    when("--block-size", "16", ALWAYS),
    option("--block-size", Refuse("a KV block has 16 tokens")),
    switch("--enable-prefix-caching --enable-chunked-prefill", ALWAYS),
    switch("--no-enable-prefix-caching", Refuse("the prefix cache is always on; a request's `cache_salt` isolates it")),
    switch("--no-enable-chunked-prefill", Refuse("prompts are always read in chunks, of up to --max-batch-tokens")),
    option("--prefix-caching-hash-algo", Accept("the prefix cache has one way of finding its blocks")),
    when("--scheduling-policy", "fcfs priority", Accept("requests run by their `priority`, and then oldest first")),
    option("--scheduling-policy --scheduler-cls", Refuse("requests run by their `priority`, and then oldest first")),
    option(
        "--waiting-served-ratio --max-waiting-tokens --long-prefill-token-threshold --num-scheduler-steps",
        Accept("requests join the batch at every step, and prompts are read in chunks that keep streams flowing"),
    ),
    switch("--async-scheduling", Accept("the scheduler has one mode")),
    option("--swap-space", Accept("a preempted request is computed again, and nothing is swapped")),
    when("--cpu-offload-gb", "0", ALWAYS),
    option("--cpu-offload-gb", Refuse("weights stay on the GPUs; use more --shards, or --quantization")),
    option("--kv-transfer-config --kv-events-config --kv-offloading-size", Refuse("the KV cache stays on the GPUs")),
    switch("--enable-sleep-mode", Refuse("to free the GPUs, stop the server")),
    // Kernels.
    switch("--no-enforce-eager", Unset("--enforce-eager")),
    when("--cuda-graphs", "0", Set("--enforce-eager", None)),
    option(
        "--cuda-graphs --cudagraph-capture-sizes --max-cudagraph-capture-size --max-seq-len-to-capture",
        Accept("the sizes of the CUDA graphs follow --max-batch-sequences"),
    ),
    option("--compilation-config -cc --optimization-level --attention-backend --moe-backend", NO_TORCH),
    switch("-O0 -O1 -O2 -O3 --disable-custom-kernels", NO_TORCH),
    // Generation.
    switch("--enable-auto-tool-choice --enable-reasoning --enable-prefill-logprobs", ALWAYS),
    switch("--enable-prompt-tokens-details --enable-request-id-headers", ALWAYS),
    switch("--no-enable-auto-tool-choice", Refuse("tool calls are always parsed; a request may set `tool_choice`")),
    when("--chat-template-content-format", "auto string", Accept("a template gets a message's text as one string")),
    option("--chat-template-content-format", Refuse("a template gets a message's text as one string")),
    when("--response-role", "assistant", ALWAYS),
    option("--response-role", Refuse("a reply's role is `assistant`")),
    when("--logprobs-mode", "raw_logprobs", ALWAYS),
    option("--logprobs-mode", Refuse("log-probabilities are those of the model's own logits")),
    option("--seed", Accept("there is no seed for the whole server; a request may give its own `seed`")),
    option("--guided-decoding-backend", Accept("llguidance compiles all grammars")),
    option(
        "--structured-outputs-config",
        Refuse("llguidance compiles all grammars; for reasoning, use --reasoning-parser"),
    ),
    switch("--disable-grammar-support", Refuse("structured output is always on")),
    option(
        "--max-logprobs --max-best-of --max-stop-sequences --max-top-n-tokens --max-client-batch-size --payload-limit",
        Accept("the limits on a request are fixed"),
    ),
    switch("--return-tokens-as-token-ids", Refuse("a request may set `return_token_ids`")),
    switch("--enable-force-include-usage", Refuse("a request may set `stream_options.include_usage`")),
    switch("--trust-request-chat-template", Refuse("a request cannot bring a template; use --chat-template")),
    switch("--enable-prompt-embeds", Refuse("a prompt is text or token ids")),
    option(
        "--tool-parser-plugin --reasoning-parser-plugin --logits-processors --middleware --worker-cls",
        Refuse("no Python code is run"),
    ),
    option("-sc", Alias("--speculative-config")),
    when("--speculative-model", "[ngram] ngram", Set("--speculation", Some("ngram"))),
    option("--speculative-model", Alias("--draft-model")),
    option("--ngram-prompt-lookup-max --ngram-prompt-lookup-min", Accept("the longest match counts")),
    option("--watermark-gamma --watermark-delta", Refuse("output is never watermarked")),
    // LoRA.
    switch("--no-enable-lora", Unset("--enable-lora")),
    option("--max-cpu-loras", Accept("an adapter that has no slot waits in a temporary file")),
    when("--lora-dtype", "auto", ALWAYS),
    option("--lora-dtype", Refuse("adapters are held in the model's format, which --dtype chooses")),
    switch("--fully-sharded-loras", Accept("each shard has its part of one of a layer's two matrices")),
    switch("--specialize-active-lora", Accept("one CUDA graph serves any number of adapters")),
    option("--lora-extra-vocab-size", Accept("an adapter that adds tokens is refused")),
    option("--lora-target-modules", Refuse("every linear layer has room for adapters")),
    option("--long-lora-scaling-factors", Refuse("an adapter has its base's RoPE")),
    switch("--enable-lora-bias", Refuse("an adapter with trained biases is refused")),
    option("--default-mm-loras", Refuse("only text is served")),
    switch("--enable-tower-connector-lora", TEXT_ONLY),
    // HTTP.
    option("--hostname", Alias("--host")),
    option("-p", Alias("--port")),
    option("--shutdown-timeout --graceful-termination-timeout -g", Alias("--drain-timeout")),
    option("--cors-allow-origin", Alias("--allowed-origins")),
    when("--allowed-methods --allowed-headers", r#"["*"] *"#, ALWAYS),
    option("--allowed-methods --allowed-headers", CORS),
    switch("--allow-credentials", CORS),
    option("--ssl-keyfile --ssl-certfile --ssl-ca-certs --ssl-cert-reqs --ssl-ciphers", NO_TLS),
    switch("--enable-ssl-refresh", NO_TLS),
    option("--uds --root-path --grpc-port --ngrok-authtoken --ngrok-edge", Refuse("put a proxy before the server")),
    switch("--grpc --ngrok", Refuse("the server speaks HTTP, on --host and --port")),
    switch("--disable-fastapi-docs", Accept("there are no pages of docs; /openapi.json stays")),
    // Logs and metrics.
    switch("--json-output", Set("--log-format", Some("json"))),
    option("--log-level --uvicorn-log-level", Accept("RUST_LOG sets the level of the log")),
    switch("--disable-log-requests --enable-log-requests --disable-uvicorn-access-log", REQUEST_LOG),
    option("--max-log-len --disable-access-log-for-endpoints", REQUEST_LOG),
    switch("--enable-log-outputs", Refuse("neither prompts nor output are ever logged")),
    switch(
        "--disable-log-stats --enable-server-load-tracking",
        Accept("statistics are always in /metrics, and only there"),
    ),
    option("--prometheus-port", Accept("/metrics is on --port")),
    option("--usage-stats", Accept("no statistics are ever sent")),
    switch("--env -e", Accept("/info describes the server")),
    option(
        "--otlp-traces-endpoint --collect-detailed-traces --otlp-endpoint --otlp-service-name",
        Refuse("no traces are exported; the log has each request's id"),
    ),
];
