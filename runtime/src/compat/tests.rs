use serde_json::{Value, json};
use shardwright_planner::{KvCacheDtype, Quantization, Request, Task};
use shardwright_tests::assert_mentions;

use super::*;
use crate::cli::{LogFormat, ServeArgs};

/// `line` may start with variables, as in a shell.
fn read(line: &str) -> Result<(Command, Vec<String>), String> {
    let mut words = line.split_whitespace().peekable();
    let variables = std::iter::from_fn(|| words.next_if(|word| word.contains('='))?.split_once('='));
    let environment = variables.map(|(name, value)| (name.into(), value.into())).collect();
    let words = Vec::from_iter(["shardwright"].into_iter().chain(words).map(OsString::from));
    parse(&words, &environment).map_err(|error| error.to_string())
}

#[track_caller]
fn serve(line: &str) -> ServeArgs {
    let Command::Serve(arguments) = read(line).unwrap().0 else { panic!("{line} does not serve") };
    *arguments
}

#[track_caller]
fn notes(line: &str) -> String {
    read(line).unwrap().1.join("\n")
}

#[track_caller]
fn refusal(line: &str) -> String {
    read(line).err().expect("it was accepted")
}

fn sizes() -> Request {
    Request {
        shards: Some(2),
        memory_fraction: Some(0.8),
        max_context_tokens: Some(32_000),
        max_batch_tokens: Some(4096),
        max_batch_sequences: Some(7),
        kv_cache_dtype: KvCacheDtype::Fp8,
        ..Request::default()
    }
}

const VLLM_SIZES: &str = "--model org/m -tp 2 --gpu_memory_utilization=0.8 --max-model-len 32k \
    --max-num-batched-tokens 4K --max-num-seqs 7 --kv-cache-dtype fp8_e4m3";

#[test]
fn a_command_line_of_vllm_sets_our_flags() {
    let arguments = serve(&format!(
        r#"serve {VLLM_SIZES} --served-model-name a b --api-key k l --load-format dummy -q awq_marlin
           --allowed-origins ["http://a","http://b"] --override-generation-config.top_p 0.5 --shutdown-timeout 9"#
    ));
    assert_eq!((arguments.model.as_str(), arguments.sizing.request()), ("org/m", sizes()));
    let api = arguments.api_config();
    assert_eq!(
        [api.model_names, api.api_keys, api.allowed_origins],
        [["a", "b"], ["k", "l"], ["http://a", "http://b"]]
    );
    assert_eq!((arguments.random_weights, arguments.drain_timeout), (true, 9));
    assert_eq!(arguments.loading.quant_method.unwrap(), "awq");
    assert_eq!(json!(arguments.override_generation_config), json!([{"top_p": 0.5}]));
}

#[test]
fn tgis_flags_and_its_variables_set_the_same() {
    let settings = "model-id=org/m num-shard=2 sharded=true cuda-memory-fraction=0.8 max-total-tokens=32000 \
        max-batch-prefill-tokens=4096 max-batch-size=7 kv-cache-dtype=fp8_e4m3fn hostname=0.0.0.0 port=80 \
        json-output=true cuda-graphs=0 quantize=eetq cors-allow-origin=http://a trust-remote-code=false";
    let pairs = || settings.split(' ').map(|setting| setting.split_once('=').unwrap());
    let flags = String::from_iter(pairs().map(|(name, value)| format!(" --{name}={value}")));
    let variables = pairs().map(|(name, value)| format!("{}={value} ", name.to_uppercase().replace('-', "_")));
    for line in [format!("serve{flags}"), format!("{}serve", String::from_iter(variables))] {
        let arguments = serve(&line);
        assert_eq!(arguments.sizing.request(), Request { quantization: Some(Quantization::Int8), ..sizes() });
        assert_eq!(
            (arguments.model.as_str(), arguments.host.as_str(), arguments.http_port().unwrap()),
            ("org/m", "0.0.0.0", 80)
        );
        assert!(arguments.enforce_eager && arguments.log_format == LogFormat::Json);
        assert_eq!(arguments.api_config().allowed_origins, ["http://a"]);
    }
}

#[test]
fn plan_takes_the_sizing_flags_and_none_of_a_server() {
    let line = format!("API_KEY= CUDA_GRAPHS=0 plan --gpu-type H100 --gpus-per-node 8 {VLLM_SIZES}");
    let Command::Plan(arguments) = read(&line).unwrap().0 else { panic!("it does not plan") };
    assert_eq!(arguments.sizing.request(), sizes());
    assert_mentions(&refusal(&format!("{line} --hostname a")), &["--hostname is for `shardwright serve`"]);
}

#[test]
fn vllms_spellings_of_a_task_set_ours() {
    for (flags, task) in [
        ("--task embed --task auto", None),
        ("--runner auto --convert none", None),
        ("--runner generate", Some(Task::Generate)),
        ("--task Embedding", Some(Task::Embed)),
        ("--runner pooling --convert embed", Some(Task::Embed)),
        ("--task rerank", Some(Task::Rerank)),
        ("--task score", Some(Task::Rerank)),
        ("--convert classify", Some(Task::Rerank)),
    ] {
        assert_eq!(serve(&format!("serve m {flags}")).sizing.task, task, "{flags}");
    }
    assert_mentions(&refusal("serve m --task reward"), &["--task (reward)", "generate, embed and rerank"]);
    assert_mentions(&refusal("serve m --plan {} --task embed"), &["cannot be used with"]);
}

#[test]
fn the_model_may_follow_a_list() {
    for line in ["serve --served-model-name a m", "serve --served-model-name a m --port 1"] {
        let arguments = serve(line);
        assert_eq!((arguments.model.as_str(), arguments.served_model_name), ("m", vec!["a".to_owned()]));
    }
    assert_eq!(serve("serve --api-key k m").api_key, ["k"]);
    assert_eq!(serve("serve --served-model-name a b -- m").served_model_name, ["a", "b"]);
    let message = refusal("serve --api-key s3cret s3cret m");
    assert!(message.contains("<MODEL>") && !message.contains("s3cret"), "{message}");
}

#[test]
fn an_open_context_undoes_an_earlier_one() {
    for open in ["auto", "-1"] {
        assert_eq!(serve(&format!("serve m --max-context 9 --max-model-len {open}")).sizing.max_context, None);
    }
}

#[test]
fn what_changes_nothing_gets_a_line_in_the_log() {
    for flag in [
        "--enable-prefix-caching",
        "--trust-remote-code",
        "--max-cpu-loras 8",
        "--block-size 16",
        "-dp 1",
        "-O3",
        "--scheduling-policy priority",
        "--compilation-config.level 3",
    ] {
        assert_mentions(&notes(&format!("serve {flag} m")), &[flag.split(' ').next().unwrap(), "changes nothing"]);
    }
}

#[test]
fn a_refusal_names_what_the_user_wrote() {
    for (line, phrases) in [
        ("serve m --block-size 32", ["--block-size (32)", "16 tokens"]),
        ("serve m --no-enable-prefix-caching", ["--no-enable-prefix-caching", "always on"]),
        ("serve m --enable-prefix-caching=false", ["--enable-prefix-caching (false)", "always on"]),
        ("serve m --lora-modules a", ["--lora-modules", "NAME=MODEL"]),
        ("serve m --lora-dtype float16", ["--lora-dtype (float16)", "--dtype"]),
        ("serve m --plan {} --max-loras 2", ["cannot be used with", "--max-loras"]),
        ("serve m --dtype float32", ["--dtype (float32)", "16 bits"]),
        ("QUANTIZE=bitsandbytes serve m", ["QUANTIZE (bitsandbytes)", "int8"]),
        ("NUM_SHARD=two serve m", ["'two'", "NUM_SHARD stands for --shards"]),
        ("serve m --max-model-len 3x", ["'3x'", "--max-model-len stands for --max-context"]),
        ("serve m --plan {} -tp 2", ["cannot be used with", "-tp stands for --shards"]),
        ("serve m --max-num-seqs", ["--max-num-seqs", "needs a value"]),
        ("serve m --trust-remote-code=perhaps", ["--trust-remote-code", "no value"]),
        ("serve m --no-such-flag 3", ["unexpected argument", "--no-such-flag"]),
        ("serve m --no-port", ["unexpected argument", "--no-port"]),
    ] {
        assert_mentions(&refusal(line), &phrases);
    }
    assert!(!refusal("serve m --ngrok-authtoken s3cret").contains("s3cret"));
}

#[test]
fn a_flag_wins_over_a_variable_and_ours_over_theirs() {
    let arguments = serve("NUM_SHARD=x QUANTIZE=exl2 MODEL_ID=n serve m -tp 3 --quantization int4");
    assert_eq!((arguments.model.as_str(), arguments.sizing.shards), ("m", Some(3)));
    let token = |line| serve(line).loading.hf_token;
    assert_eq!(token("HUGGING_FACE_HUB_TOKEN=a serve m").unwrap(), "a");
    assert_eq!(token("HUGGING_FACE_HUB_TOKEN=a HF_TOKEN=b serve m"), None);
}

#[test]
fn variables_that_are_meant_for_others_are_not_read() {
    for line in [
        "PORT=80 HOSTNAME=0.0.0.0 REVISION=7 MODEL_ID=m serve m",
        "PORT=tcp://10.0.0.1:80 HOSTNAME=pod-0 REVISION= serve --model-id m",
    ] {
        let arguments = serve(line);
        assert_eq!(
            (arguments.host.as_str(), arguments.http_port().unwrap(), arguments.loading.revision),
            ("127.0.0.1", 8000, None)
        );
    }
}

#[test]
fn speculation_is_asked_for_in_our_words_and_in_theirs() {
    let asked = |line: &str| match serve(line).speculation.resolve(None) {
        Ok(asked) => asked
            .map(|it| format!("{} {:?} {:?}", it.method, it.num_speculative_tokens, it.draft_model))
            .unwrap_or_default(),
        Err(error) => error.to_string(),
    };
    for (line, expected) in [
        ("serve m --speculation NGRAM", "ngram None None"),
        ("serve m --draft-model d --num-speculative-tokens 3", r#"draft Some(3) Some("d")"#),
        ("SPECULATE=2 serve --model-id m", "ngram Some(2) None"),
        ("serve m --speculate 0", ""),
        (r#"serve m -sc {"method":"ngram","num_speculative_tokens":5,"prompt_lookup_max":4}"#, "ngram Some(5) None"),
        ("serve m --speculative-config.method eagle3 --speculative-config.model d", r#"eagle3 None Some("d")"#),
        (r#"serve m --speculative-config {"method":"qwen3_next_mtp"}"#, "mtp None None"),
        (r#"serve m --speculative-config {"method":"draft_model","model":"d"}"#, r#"draft None Some("d")"#),
        (r#"serve m --speculative-config {"model":"ngram"}"#, "ngram None None"),
        ("serve m --speculative-model [ngram] --ngram-prompt-lookup-max 4", "ngram None None"),
    ] {
        assert_eq!(asked(line), expected, "{line}");
    }
    for (config, cause) in [
        (r#"{"method":"medusa"}"#, "not medusa"),
        (r#"{"tree":1}"#, "unknown field `tree`"),
        (r#"{"method":"mtp"} --speculation ngram"#, "is ngram, but the method"),
        ("{}", "needs a"),
    ] {
        let error = asked(&format!("serve m --speculative-config {config}"));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_operators_pod_reads_only_the_keys() {
    for plan in ["--plan {}", "--plan-version 1"] {
        let arguments = serve(&format!("NUM_SHARD=2 SPECULATE=3 VLLM_API_KEY=k serve m {plan}"));
        assert_eq!((arguments.sizing.shards, arguments.api_key), (None, vec!["k".to_owned()]));
    }
}

#[test]
fn one_source_gives_the_keys() {
    for (line, key) in [
        ("API_KEY=t serve m", "t"),
        ("API_KEY=t VLLM_API_KEY=v serve m", "v"),
        ("API_KEY=t VLLM_API_KEY= serve m", "t"),
        ("API_KEY= VLLM_API_KEY=v SHARDWRIGHT_API_KEY=s serve m", "s"),
        ("VLLM_API_KEY=v SHARDWRIGHT_API_KEY= serve m", ""),
        ("VLLM_API_KEY=v serve m --api-key f", "f"),
    ] {
        assert_eq!(serve(line).api_key, [key], "{line}");
    }
    assert_mentions(&notes("VLLM_API_KEY= serve m"), &["VLLM_API_KEY is empty"]);
    assert_mentions(&refusal("API_KEY= serve m"), &["API_KEY is empty"]);
}

#[test]
fn a_config_file_gives_what_the_command_line_does_not() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let line = format!("serve --config {} --api-key k --max-context 9", file.path().display());
    let yaml = "model: m\ntensor_parallel_size: 2\nmax-model-len: 8\napi-key: old\nserved-model-name: [a, b]\n\
        enforce-eager: true\nenable-lora: false\ndefault-chat-template-kwargs: {enable_thinking: false}";
    std::fs::write(&file, yaml).unwrap();
    let arguments = serve(&line);
    assert_eq!((arguments.sizing.shards, arguments.sizing.max_context), (Some(2), Some(9)));
    assert_eq!(json!([arguments.api_key, arguments.served_model_name]), json!([["k"], ["a", "b"]]));
    assert!(arguments.enforce_eager && arguments.model == "m");
    assert_eq!(arguments.default_chat_template_kwargs[0]["enable_thinking"], Value::Bool(false));

    std::fs::write(&file, "port: 1\napi-key: \"s3cret").unwrap();
    let message = refusal(&line);
    assert!(message.contains("not a YAML mapping") && !message.contains("s3cret"), "{message}");
}

#[test]
fn every_rule_and_variable_leads_to_a_flag_of_ours() {
    let program = Command::command();
    let translation = Translation::new(program.find_subcommand("serve").unwrap());
    let all = variables::names().map(|name| (name.into(), "::1".into())).collect();
    let variables = variables::settings(&all, true);
    for flag in flags::names().map(String::from).chain(variables.into_iter().map(|variable| variable.flag)) {
        assert!(translation.takes(&flag), "{flag}");
    }
}

#[test]
fn the_help_lists_only_our_flags_whatever_else_is_given() {
    let help = refusal("SPECULATE=2 serve --enable-lora --help");
    assert!(help.contains("--chat-template <FILE>") && !help.contains("--max-num-seqs"), "{help}");
}

#[test]
fn adapters_are_read_as_vllm_and_tgi_spell_them() {
    let read = |line: &str| {
        let ServeArgs { model, lora, .. } = serve(line);
        assert_eq!(model, "m");
        Value::from_iter(lora.modules().map(|entry| json!([entry.name, entry.model, entry.revision])))
    };
    let vllm = r#"serve --lora-modules a=x/y b=/z=1 m --lora-modules {"name":"c","path":"p","base_model_name":"m"}"#;
    assert_eq!(read(vllm), json!([["a", "x/y", null], ["b", "/z=1", null], ["c", "p", null]]));
    let tgi = json!([["x/y", "x/y", "v2"], ["b", "/z", null], ["c", "oci://r/c@sha256:1", null]]);
    assert_eq!(read("LORA_ADAPTERS=x/y@v2,b=/z,c=oci://r/c@sha256:1 serve m"), tgi);
    assert_eq!(serve("serve m --enable-lora --no-enable-lora").lora.config(None), None);
}

#[test]
fn the_last_api_key_flag_wins() {
    assert_eq!(serve("serve m --api-key a --api-key b").api_key, ["b"]);
    assert_eq!(serve("serve m --api-key a b --port 1 --api_key c d").api_key, ["c", "d"]);
    assert_mentions(&notes("serve m --api-key a --api-key b"), &["a later --api-key"]);
}

#[test]
fn a_key_and_the_model_are_not_taken_for_each_other() {
    let arguments = serve("MODEL_ID=n serve --api-key a s3cret");
    assert_eq!(json!([arguments.model, arguments.api_key]), json!(["n", ["a", "s3cret"]]));
    for model in ["org/m", "."] {
        let arguments = serve(&format!("MODEL_ID=org/m serve --api-key a {model}"));
        assert_eq!(json!([arguments.model, arguments.api_key]), json!([model, ["a"]]));
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "model: m").unwrap();
    let with_file = |words: &str| format!("serve {words} --config {}", file.path().display());
    for line in [with_file("--api-key s3cret org/s3cret"), "MODEL_ID=n serve --api-key s3cret org/s3cret".into()] {
        let message = refusal(&line);
        assert!(message.contains("a key or the model") && !message.contains("s3cret"), "{message}");
    }
    assert_eq!(serve(&with_file("--api-key a/b c")).api_key, ["a/b", "c"]);
    assert_eq!(serve(&with_file("m --api-key a b/c")).api_key, ["a", "b/c"]);
}

#[test]
fn a_key_in_a_file_is_taken_as_written_or_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let line = format!("serve m --config {}", file.path().display());
    for (yaml, phrase) in [
        ("api-key:", "is empty"),
        ("api_key: []", "is empty"),
        ("api-key: 0123456", "quotes"),
        ("api-key: [a, 1e5]", "quotes"),
        ("revision: 12e4", "quotes"),
    ] {
        std::fs::write(&file, yaml).unwrap();
        assert_mentions(&refusal(&line), &[phrase]);
    }
    std::fs::write(&file, "api-key: ['0123456', '1e5']\nrevision:").unwrap();
    assert_eq!(serve(&line).api_key, ["0123456", "1e5"]);
}

#[test]
fn a_variable_that_changes_nothing_may_have_any_value() {
    for name in ["TRUST_REMOTE_CODE", "DISABLE_CUSTOM_KERNELS"] {
        assert_mentions(&notes(&format!("{name}=yes serve m")), &[name, "changes nothing"]);
    }
}
