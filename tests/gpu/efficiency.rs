//! What a step asks of the GPU, as the simulated driver counts it. None of this is a time.

mod cliffs;
mod counted;
mod families;

use std::path::Path;

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::families::family;
use shardwright_tests::server::serve;

const PROMPT_TOKENS: u64 = 200;

/// The driver's counts for one step: the difference between two runs that differ by it.
struct Step([Vec<Value>; 2]);

impl Step {
    fn decode(folder: &Path, gpus: &str, flags: &str) -> Self {
        Self::between([(PROMPT_TOKENS, 1), (PROMPT_TOKENS, 2)], folder, gpus, flags)
    }

    /// The last of a prompt's chunks, which are 100 tokens long.
    fn prefill(folder: &Path, gpus: &str) -> Self {
        Self::between([(100, 1), (200, 1)], folder, gpus, "")
    }

    fn between(runs: [(u64, u32); 2], folder: &Path, gpus: &str, flags: &str) -> Self {
        let run = |(prompt_tokens, max_tokens): (u64, u32)| {
            let flags =
                format!("--device cuda --max-context 256 --max-batch-tokens 100 --max-batch-sequences 1 {flags}");
            let mut server = serve(folder, &flags).on(gpus).ready();
            server.complete(
                json!({"prompt": Vec::from_iter(0..prompt_tokens), "max_tokens": max_tokens, "ignore_eos": true}),
            );
            server.terminate();
            assert_eq!(server.wait(), 0);
            server.gpu_report()
        };
        Self(std::thread::scope(|scope| {
            runs.map(|tokens| scope.spawn(move || run(tokens))).map(|run| run.join().unwrap())
        }))
    }

    fn of(&self, gpu: usize, pointer: &str) -> u64 {
        let [before, after] = self.0.each_ref().map(|report| report[gpu].pointer(pointer).and_then(Value::as_u64));
        after.unwrap_or_else(|| panic!("nothing counts {pointer}")) - before.unwrap_or(0)
    }

    /// The kernels that add to `counter`, and by how much.
    fn by_kernel(&self, counter: &str) -> Vec<(&str, u64)> {
        let names = self.0[1][0]["kernels"].as_object().unwrap().keys();
        names
            .map(|name| (name.as_str(), self.of(0, &format!("/kernels/{name}/{counter}"))))
            .filter(|(_, count)| *count > 0)
            .collect()
    }
}

#[test]
fn a_llama_8b_layer_reads_its_weights_and_cache_once_in_ten_launches() {
    let (hidden, mlp, kv_width, vocab) = (4096, 14336, 8 * 128, 312);
    let shape = [
        ("hidden_size", hidden),
        ("intermediate_size", mlp),
        ("num_attention_heads", 32),
        ("head_dim", 128),
        ("num_hidden_layers", 1),
    ];
    let folder =
        shape.into_iter().fold(TinyModel::default(), |model, (field, value)| model.with(field, value)).in_folder();
    let step = Step::decode(folder.path(), "1xH100", "--random-weights --matmul own");

    let weight_bytes = 2 * hidden * (2 * hidden + 2 * kv_width + 3 * mlp + vocab);
    let kv_bytes = 2 * 2 * kv_width * (PROMPT_TOKENS + 1);
    let read_bytes: u64 = step.by_kernel("globalReadBytes").iter().map(|(_, bytes)| bytes).sum();
    let ratio = read_bytes as f64 / (weight_bytes + kv_bytes) as f64;
    println!("requested, activations included: {ratio:.4} of the weights and the cache");
    assert!((1.0..=1.05).contains(&ratio), "{ratio}");
    // Were each query head to read its keys for itself, this would be 4.
    let attention = step.of(0, "/kernels/flash_decode/globalReadBytes") as f64 / kv_bytes as f64;
    assert!((1.0..1.1).contains(&attention), "{attention}");

    let outside_the_layer = ["embedding", "final norm", "head", "sampling"].len() as u64;
    assert!(step.of(0, "/launches") <= 10 + outside_the_layer);
    assert_eq!((step.of(0, "/graphLaunches"), step.of(0, "/directLaunches")), (1, 0));
    assert_eq!(step.by_kernel("uncoalescedAccesses"), []);
    assert_eq!(step.by_kernel("bankConflicts"), []);
}

#[test]
fn a_sharded_decode_step_is_one_graph_launch_unless_the_copy_collective_cuts_it() {
    let folder = TinyModel::default().in_folder();
    let all_reduces = 1 + 2 * 2;
    for (collective, graphs) in [("nccl", 1), ("copy", all_reduces + 1)] {
        let step = Step::decode(folder.path(), "2xA10G", &format!("--shards 2 --matmul own --collective {collective}"));
        for gpu in 0..2 {
            assert_eq!((step.of(gpu, "/graphLaunches"), step.of(gpu, "/directLaunches")), (graphs, 0), "{collective}");
        }
    }
}

#[test]
fn a_decode_step_routes_inside_its_graph_and_reads_only_the_chosen_experts() {
    let (hidden, width, chosen, layers) = (96, 88, 3, 2);
    let step = Step::decode(family("qwen3-moe").in_folder().path(), "1xA10G", "--matmul own");
    assert_eq!((step.of(0, "/graphLaunches"), step.of(0, "/directLaunches")), (1, 0));
    let chosen_bytes = 2 * 3 * hidden * width * chosen * layers;
    let ratio = step.of(0, "/kernels/experts_few_half/globalReadBytes") as f64 / chosen_bytes as f64;
    println!("requested, activations included: {ratio:.4} of the chosen experts' weights");
    assert!((1.0..1.15).contains(&ratio), "{ratio}");
}

/// An expert gets 40 of these tokens on average, so reading its weights for each would give a ratio of 40.
#[test]
fn a_prefill_step_reads_an_expert_once_for_many_tokens() {
    let (hidden, width, experts, layers) = (96, 200, 5, 2);
    let step = Step::prefill(family("mixtral").in_folder().path(), "1xA10G");
    let all_bytes = 2 * 3 * hidden * width * experts * layers;
    let ratio = step.of(0, "/kernels/experts_many_half/globalReadBytes") as f64 / all_bytes as f64;
    println!("requested, activations included: {ratio:.4} of the experts' weights");
    assert!((1.0..2.0).contains(&ratio), "{ratio}");
    assert_eq!(step.of(0, "/kernels/experts_many_half/bankConflicts"), 0);
}
