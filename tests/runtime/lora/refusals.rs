//! An adapter that cannot be served is refused by name: at the start if it is on the command line, and otherwise with no
//! harm to the rest.

use serde_json::{Value, json};
use shardwright_tests::adapters::{TinyAdapter, adapter};
use shardwright_tests::checkpoint::{Tensor, TinyModel};
use shardwright_tests::checks::lora::{Folders, TOLERANCE, cases};
use shardwright_tests::server::{Server, serve};

use crate::{TEXT, assert_mentions};

const V_PROJ: &str = "base_model.model.model.layers.1.self_attn.v_proj";

fn changed(name: &str, change: impl FnOnce(&mut TinyAdapter)) -> TinyAdapter {
    let mut own = adapter(name);
    change(&mut own);
    own
}

fn with_tensor(key: &str, shape: &[usize]) -> TinyAdapter {
    let tensor = Tensor { shape: shape.to_vec(), values: vec![0.0; shape.iter().product()] };
    changed("head", |own| drop(own.tensors.insert(key.to_owned(), tensor)))
}

fn renamed(name: &str, from: &str, to: &str) -> TinyAdapter {
    let rename = |(key, tensor): (String, Tensor)| (key.replace(from, to), tensor);
    let own = changed(name, |own| own.tensors = std::mem::take(&mut own.tensors).into_iter().map(rename).collect());
    own.with("target_modules", "all-linear")
}

/// Serves them from a file, and checks that each is refused with its cause.
#[track_caller]
fn assert_refused(folders: &Folders, flags: &str, bad: &[(TinyAdapter, &str)]) -> Server {
    let entry = |(index, (adapter, _)): (usize, &(TinyAdapter, _))| {
        adapter.write(folders.path(index.to_string()));
        json!({"name": index.to_string(), "model": folders.path(index.to_string())})
    };
    let list = json!({"adapters": Value::from_iter(bad.iter().enumerate().map(entry))});
    std::fs::write(folders.path("list"), list.to_string()).unwrap();
    let server = folders.serve(&format!("{flags} --lora-modules-file {}", folders.path("list").display())).ready();
    for (index, (_, cause)) in bad.iter().enumerate() {
        let (status, reply) = server.post(TEXT, json!({"model": index.to_string(), "prompt": "a"}));
        assert_eq!((status, &reply["error"]["code"]), (400, &json!("adapter_refused")), "{cause}: {reply}");
        assert_mentions(reply["error"]["message"].as_str().unwrap(), &[cause]);
    }
    server
}

#[test]
fn each_fault_is_named_and_harms_nothing_that_serves() {
    let folders = Folders::new(&["v"]);
    TinyModel::default().with("num_hidden_layers", 1).write(folders.path("shallower"));
    // A copy of the base under another name is the same base.
    TinyModel::default().write(folders.path("copy"));
    adapter("v").with("base_model_name_or_path", folders.path("copy").to_str()).write(folders.path("v"));
    let b = format!("{V_PROJ}.lora_B.weight");
    let bad = [
        (adapter("v").with("use_dora", true), "`use_dora`"),
        (adapter("v").with("modules_to_save", json!(["norm"])), "`modules_to_save`"),
        (adapter("v").with("peft_type", "LOHA"), "LOHA"),
        (adapter("v").with("r", 4), "gives model.layers.0.self_attn.v_proj rank 4"),
        (adapter("v").with("target_modules", json!(["k_proj"])), "would change nothing"),
        (adapter("v").with("base_model_name_or_path", folders.path("shallower").to_str()), "which has 1 layers"),
        (adapter("down"), "its rank is 64, and the plan has room for 32"),
        (adapter("awq"), "another base model: its model.layers.0.mlp.down_proj has shape"),
        (adapter("flan-t5"), "another base model: the served model has no linear layer"),
        (renamed("v", "layers.1", "layers.2"), "no linear layer model.layers.2.self_attn.v_proj"),
        (changed("v", |own| own.tensors.get_mut(&b).unwrap().values[9] = f32::NAN), "NaN or infinite"),
        (changed("v", |own| drop(own.tensors.remove(&b))), "only one of lora_A and lora_B"),
        (changed("v", |own| own.tensors.clear()), "would change nothing"),
        (with_tensor(&b, &[0]), "must be matrices"),
        (with_tensor(&format!("{V_PROJ}.lora_magnitude_vector"), &[128]), "lora_magnitude_vector"),
        (with_tensor("base_model.model.model.embed_tokens.lora_embedding_A", &[5, 9]), "changes an embedding"),
        (with_tensor("base_model.model.lm_head.base_layer.weight", &[9, 96]), "its lm_head has shape [9, 96]"),
    ];
    let server = assert_refused(&folders, "--max-lora-rank 32", &bad);
    assert!(cases("v")[0].decoding_error(&server, "v") <= TOLERANCE);
    assert_eq!(server.get("/v1/models").1["data"].as_array().unwrap().len(), 2);
}

#[test]
fn routed_experts_and_absorbed_projections_are_out_of_reach() {
    let name = "deepseek-v3";
    let bad = [
        (renamed(name, "shared_experts", "experts.0"), "routed experts"),
        // As PEFT saves them with transformers 5, where `target_modules` does not name them.
        (
            renamed(name, "shared_experts.up_proj", "experts").with("target_modules", json!(["o_proj"])),
            "routed experts",
        ),
        (renamed(name, "q_b_proj", "kv_b_proj"), "kv_b_proj"),
    ];
    assert_refused(&Folders::new(&[name]), "", &bad);
}

#[test]
fn on_the_command_line_it_stops_the_server_before_the_weights_are_read() {
    let folders = Folders::new(&["v"]);
    std::fs::write(folders.base().join("model.safetensors"), "damaged").unwrap();
    adapter("v").with("use_dora", true).write(folders.path("dora"));
    adapter("awq").write(folders.path("other"));
    let module = |name: &str, folder: &str| format!("--lora-modules {name}={}", folders.path(folder).display());
    let plan = r#"{"version":2,"shards":1,"maxContextTokens":64,"minConcurrentSequences":1,"maxBatchTokens":8,"maxBatchSequences":1}"#;
    for (flags, cause) in [
        (module("bad", "dora"), "the adapter bad: adapter_config.json: it sets `use_dora`"),
        (module("bad", "other"), "the adapter bad: it is for another base model"),
        (module("bad", "absent"), "there is no folder"),
        (module("bad", "base"), "has no adapter_config.json"),
        (module("base", "v"), "that name means the base model"),
        (module("v", "v"), "two adapters have the name v"),
        ("--max-lora-rank 4".to_owned(), "its rank is 8"),
        ("--max-loras 0".to_owned(), "maxLoras must be from 1"),
    ] {
        assert_mentions(&folders.serve(&flags).refusal(), &[cause]);
    }
    let mut without_room = folders.serve(&format!("--plan {plan}")).start();
    assert_eq!(without_room.wait(), 1);
    assert_mentions(&without_room.termination_message(), &["no room for adapters"]);
    assert_mentions(&serve(folders.path("v"), "").refusal(), &["only an adapter", "--lora-modules"]);
}

#[test]
fn an_adapter_that_overflows_spoils_neither_its_batch_nor_the_blocks_that_it_leaves() {
    let folders = Folders::new(&["v"]);
    adapter("all").with("lora_alpha", 1e30).write(folders.path("huge"));
    let server =
        folders.serve(&format!("--max-context 256 --lora-modules huge={}", folders.path("huge").display())).ready();
    let overflowing = json!({"model": "huge", "prompt": vec![5; 100], "max_tokens": 100, "ignore_eos": true});
    for _ in 0..3 {
        std::thread::scope(|scope| {
            scope.spawn(|| server.post(TEXT, &overflowing));
            assert!(cases("v")[0].decoding_error(&server, "v") <= TOLERANCE);
        });
    }
    assert!(cases("v").iter().all(|case| case.decoding_error(&server, "v") <= TOLERANCE) && server.is_ready());
}
