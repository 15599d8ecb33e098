//! An adapter's name works wherever the base's does.

use std::process::Command;

use serde_json::{Value, json};
use shardwright_hub_standin::StandIn;
use shardwright_tests::binary;
use shardwright_tests::checks::lora::{Folders, TOLERANCE, cases};
use shardwright_tests::server::serve;

use crate::{CHAT, MESSAGES, RESPONSES, TEXT, assert_mentions, with};

fn plan_command(folders: &Folders, flags: &str) -> Command {
    let mut command = Command::new(binary("shardwright"));
    command.arg("plan").arg(folders.base()).args(["--gpu-type", "A10G", "--gpus-per-node", "1"]);
    command.args(flags.split_whitespace());
    command
}

#[test]
fn every_route_takes_an_adapter_s_name() {
    let server = Folders::new(&["all", "v"]).serve("").ready();
    let (prompt, messages) = ("Once upon a time", json!([{"role": "user", "content": "Hello"}]));
    let text = |path, request: &Value, at: &str, model: &str| {
        let reply = server.reply(path, with(request.clone(), json!({"model": model, "temperature": 0})));
        assert_eq!(reply["model"], model);
        reply.pointer(at).unwrap().clone()
    };
    let (completion, chat) =
        (json!({"prompt": prompt, "max_tokens": 8}), json!({"messages": messages, "max_tokens": 8}));
    let answer = |model| text(CHAT, &chat, "/choices/0/message/content", model);
    let continuation = |model| text(TEXT, &completion, "/choices/0/text", model);
    assert!(answer("all") != answer("base") && continuation("all") != continuation("base"));
    assert_eq!(text(MESSAGES, &chat, "/content/0/text", "all"), answer("all"));
    let response = json!({"input": messages, "max_output_tokens": 8});
    assert_eq!(text(RESPONSES, &response, "/output/0/content/0/text", "all"), answer("all"));
    let generate = |name| json!({"inputs": prompt, "parameters": {"max_new_tokens": 8, "adapter_id": name}});
    assert_eq!(server.reply("/generate", generate("all"))["generated_text"], continuation("all"));
    assert_eq!(server.post("/generate", generate("none")).0, 404);

    for request in [json!({"prompt": prompt}), json!({"inputs": prompt})] {
        let naming = |model| with(request.clone(), json!({"model": model}));
        assert_eq!(server.reply("/tokenize", naming("v")), server.reply("/tokenize", request.clone()));
        assert_eq!(server.post("/tokenize", naming("none")).0, 404);
    }
    assert!(
        server.reply("/v1/messages/count_tokens", json!({"model": "v", "messages": messages}))["input_tokens"].is_u64()
    );
    let models = server.get("/v1/models").1["data"].take();
    let listed = Vec::from_iter(models.as_array().unwrap().iter().map(|model| json!([model["id"], model["parent"]])));
    assert_eq!(json!(listed), json!([["base", null], ["all", "base"], ["v", "base"]]));
    assert_eq!(server.get("/v1/models/v").1, models[2]);
    let (status, reply) = server.post(TEXT, json!({"model": "none", "prompt": prompt}));
    assert!(status == 404 && reply.to_string().contains("base, all, v"), "{reply}");
}

#[test]
fn an_adapter_on_the_hub_is_planned_and_then_served_from_the_cache_while_the_hub_is_down() {
    let (folders, mut hub) = (Folders::new(&["v"]), StandIn::start().unwrap());
    let (commit, endpoint, cache) =
        (hub.publish("team/v", folders.path("v")).unwrap(), hub.endpoint(), folders.path("cache"));
    let mut plan = plan_command(&folders, "--lora-modules v=team/v");
    let text = plan.env_clear().env("HF_ENDPOINT", &endpoint).env("HF_HOME", &cache).output().unwrap().stdout;
    assert!(String::from_utf8(text).unwrap().contains("1 LoRA adapter of rank 8") && !cache.exists());

    let flags = format!("--dtype float16 --lora-adapters v=team/v@{commit}");
    let launch = || serve(folders.base(), &flags).env("HF_ENDPOINT", &endpoint).env("HF_HOME", &cache);
    drop(launch().ready());
    hub.stop();
    assert!(cases("v")[0].decoding_error(&launch().ready(), "v") <= TOLERANCE);
}

#[test]
fn the_plan_has_room_for_the_adapters_that_it_is_told_of() {
    let folders = Folders::new(&["k", "patterns"]);
    let plan = |flags: &str| {
        let output = plan_command(&folders, &format!("--output json {flags}")).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    let modules = folders.flags().replace("--served-model-name=base", "");
    for (flags, room) in [
        (String::new(), json!([null, null])),
        (modules.clone(), json!([2, 20])),
        (format!("{modules} --enable-lora"), json!([4, 64])),
        ("--lora-modules-file none.json --max-lora-rank 8".to_owned(), json!([4, 8])),
    ] {
        let plan = plan(&flags);
        assert_eq!(json!([plan["maxLoras"], plan["maxLoraRank"]]), room, "{flags}");
        assert_eq!(plan["ranks"][0]["loraBytes"].is_u64(), !flags.is_empty());
    }
    assert_mentions(plan(&modules)["message"].as_str().unwrap(), &["2 LoRA adapters of rank 20"]);
}
