//! The flags, environment variables, exit codes and JSON output of both programs.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use shardwright_hub_standin::StandIn;
use shardwright_tests::binary;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::server::serve;
use tempfile::TempDir;

use crate::fixtures::{Facts, path};

/// Runs command lines in a folder of its own. Its environment names no cluster, and no hub but a stand-in.
struct Shell {
    folder: TempDir,
    hub: StandIn,
}

impl Shell {
    fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), hub: StandIn::start().unwrap() }
    }

    /// `line` may start with variables, as in a shell. Returns the exit code and standard output.
    fn run(&self, line: &str) -> (i32, String) {
        let mut words = line.split_whitespace().peekable();
        let variables: Vec<_> =
            std::iter::from_fn(|| words.next_if(|word| word.contains('='))?.split_once('=')).collect();
        let mut command = Command::new(binary(words.next().unwrap()));
        command.args(words).current_dir(&self.folder).env_clear().env("HOME", self.folder.path());
        let output = command.env("HF_ENDPOINT", self.hub.endpoint()).envs(variables).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    }

    fn write(&self, file: &str, text: &str) {
        let file = self.folder.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
}

/// Reads the entry of one flag in clap's short help.
fn add_flag(facts: &mut Facts, command: &str, entry: &str) {
    let words: Vec<_> = entry.split_whitespace().collect();
    let at = words.iter().position(|word| word.starts_with("--")).unwrap();
    let mut add = |fact: &str| facts.add(format!("{command} {} {fact}", words[at]));
    add(if words.get(at + 1).is_some_and(|word| word.starts_with('<')) { "takes a value" } else { "is a switch" });
    if at == 1 {
        add(&format!("is also {}", words[0].trim_end_matches(',')));
    }
    let text = words.join(" ");
    for (kind, values) in text.split('[').filter_map(|note| note.split_once(']')?.0.split_once(": ")) {
        match kind {
            "alias" | "aliases" => values.split(", ").for_each(|alias| add(&format!("is also {alias}"))),
            "possible values" => values.split(", ").for_each(|value| add(&format!("accepts {value}"))),
            "env" => add(&format!("is also ${}", values.split('=').next().unwrap())),
            // Other defaults are prose, or images that are tagged with the version.
            "default" if !values.contains(' ') && !values.starts_with("localhost/") => {
                add(&format!("defaults to {values}"))
            }
            _ => {}
        }
    }
}

#[test]
fn released_flags_stay() {
    let (shell, mut facts) = (Shell::new(), Facts::default());
    for command in [
        "shardwright",
        "shardwright plan",
        "shardwright serve",
        "shardwright bench",
        "shardwright libraries",
        "shardwright-operator",
        "shardwright-operator crd",
        "shardwright-operator explain",
    ] {
        let (code, help) = shell.run(&format!("{command} -h"));
        assert_eq!(code, 0, "{command} -h");
        // A long entry goes on in the next lines.
        let mut entries: Vec<String> = Vec::new();
        for line in help.lines() {
            match entries.last_mut() {
                _ if line.trim_start().starts_with('-') => entries.push(line.to_owned()),
                Some(entry) if line.starts_with("        ") => entry.push_str(line),
                _ => {}
            }
        }
        entries.iter().for_each(|entry| add_flag(&mut facts, command, entry));
    }
    facts.assert_keeps("flags.txt");
}

#[test]
fn released_commands_keep_their_exit_codes_and_json() {
    let (shell, mut facts) = (Shell::new(), Facts::default());
    shell.hub.publish("test/70b", path("inputs/configs/llama-2-70b")).unwrap();
    shell.hub.publish("test/8b", path("inputs/configs/llama-3.1-8b")).unwrap();
    TinyModel::default().write(shell.folder.path().join("tiny"));
    for line in [
        "shardwright plan test/70b --gpu-type A10G --gpus-per-node 8",
        "shardwright plan test/70b --gpu-type A10G --gpus-per-node 4",
        "shardwright plan test/70b --gpu-type A10G --gpus-per-node 8 --output json",
        "shardwright plan test/70b --gpu-type A10G --gpus-per-node 4 --output json",
        "shardwright plan test/70b --gpu-type A10G --gpus-per-node 8 --num-shard 4 --output json",
        "shardwright plan test/70b --gpu-type T4 --gpus-per-node 8 --output json",
        "shardwright plan test/70b --gpu-type Custom --gpu-memory 81920 --gpus-per-node 1 --quantization int4",
        "shardwright plan test/8b --gpu-type A10G --gpus-per-node 1 --cuda-memory-fraction 0.7 --output json",
        "shardwright plan test/8b --gpu-type A10G --gpus-per-node 1 --max-context 30000 --output json",
        "shardwright plan test/8b --gpu-type A10G --gpus-per-node 1 --min-concurrent-sequences 4 --output json",
        "shardwright plan tiny --gpu-type H100 --gpus-per-node 1 --kv-cache-dtype fp8",
        "shardwright plan test/8b --gpu-type H100 --gpus-per-node 1 --quantization int8",
        "shardwright plan test/70b --gpu-type Custom --gpus-per-node 8",
        "shardwright plan test/70b --gpu-type A10G --gpus-per-node 8 --max-context 5000",
        "shardwright plan test/absent --gpu-type A10G --gpus-per-node 8",
        "shardwright serve tiny --port 0 --no-such-flag",
        "shardwright serve tiny --port 0 --device cpu --max-context 5000",
        "shardwright serve tiny --port 0 --device cpu --plan-version 999",
        "shardwright serve test/absent --port 0 --device cpu",
        "shardwright bench",
        "shardwright --version",
        "shardwright-operator --version",
        "shardwright-operator --no-such-flag",
        "shardwright-operator crd",
        // With no cluster.
        "shardwright-operator",
        "shardwright-operator explain -f absent.yaml",
    ] {
        let (code, output) = shell.run(line);
        facts.add(format!("{line} exits with {code}"));
        if line.ends_with("--output json") {
            let mut report: Value = serde_json::from_str(&output).unwrap_or_else(|error| panic!("{line}: {error}"));
            // Which advice a model gets depends on the sizing rules; the keys of each kind of advice do not.
            for alternative in report["alternatives"].take().as_array().unwrap() {
                facts.add_json(&format!("plan JSON, alternative {} ", alternative["kind"]), alternative);
            }
            report.as_object_mut().unwrap().remove("alternatives");
            facts.add_json(&format!("plan JSON, exit code {code} "), &report);
        }
    }

    let model = shell.folder.path().join("tiny");
    let mut server = serve(model, "--device cpu --plan-version 1").ready();
    let flags = "--requests 2 --prompt-tokens 4 --output-tokens 4 --seed 1 --output json";
    let (code, output) = shell.run(&format!("shardwright bench {} {flags}", server.address));
    facts.add_json(&format!("bench JSON, exit code {code} "), &serde_json::from_str(&output).unwrap());
    server.terminate();
    facts.add(format!("shardwright serve exits with {} on SIGTERM", server.wait()));
    facts.assert_keeps("commands.txt");
}

/// Those that stand for no flag, and so are not in the help.
#[test]
fn released_environment_variables_keep_their_effect() {
    let (shell, mut facts) = (Shell::new(), Facts::default());
    let model = TinyModel::default().in_folder();
    for repo in ["test/open", "test/gated"] {
        shell.hub.publish(repo, model.path()).unwrap();
    }
    shell.hub.gate("test/gated", "secret");
    for file in ["token-file", "hf-home/token", "caches/huggingface/token", "user/.cache/huggingface/token"] {
        shell.write(file, "secret");
    }
    // It has no models, so only a request that goes through the proxy finds one.
    let empty_hub = StandIn::start().unwrap();
    for (variables, repo) in [
        ("", "test/gated"),
        ("HF_TOKEN=secret", "test/gated"),
        ("HF_TOKEN_PATH=token-file", "test/gated"),
        ("HF_HOME=hf-home", "test/gated"),
        ("XDG_CACHE_HOME=caches", "test/gated"),
        ("HOME=user", "test/gated"),
        ("", "test/open"),
        ("SHARDWRIGHT_HUB_CA=not-a-certificate", "test/open"),
        ("HF_ENDPOINT=$EMPTY_HUB", "test/open"),
        ("HF_ENDPOINT=$EMPTY_HUB HTTP_PROXY=$HUB", "test/open"),
        ("HF_ENDPOINT=$EMPTY_HUB HTTP_PROXY=$HUB NO_PROXY=127.0.0.1", "test/open"),
    ] {
        let line = format!("{variables} shardwright plan {repo} --gpu-type A10G --gpus-per-node 1");
        let (code, _) =
            shell.run(&line.replace("$EMPTY_HUB", &empty_hub.endpoint()).replace("$HUB", &shell.hub.endpoint()));
        facts.add(format!("{} exits with {code}", line.trim()));
    }

    let home = shell.folder.path().join("downloads");
    serve("test/open", "--device cpu").env("HF_HOME", &home).env("HF_ENDPOINT", shell.hub.endpoint()).ready();
    let is_cached = |cache: &Path| cache.join("models--test--open/refs/main").is_file();
    facts.add(format!("shardwright serve caches in $HF_HOME/hub: {}", is_cached(&home.join("hub"))));
    facts.assert_keeps("environment.txt");
}
