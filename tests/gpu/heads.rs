//! Draft heads on GPUs, against their makers' code.

use serde_json::json;
use shardwright_tests::checks::heads::{FOUR_ROWS, Folders, Reference};
use shardwright_tests::checks::speculation::{Counts, assert_same_reply, request};
use shardwright_tests::heads::{EAGLE3, MTP};

use crate::TOLERANCE;

/// The longest prompt takes two steps.
const SMALL: &str = "--device cuda --max-batch-tokens 24 --max-batch-sequences 4";

#[test]
fn a_layer_for_multi_token_prediction_drafts_what_transformers_does_on_two_gpus() {
    let folders = Folders::named("qwen3.5");
    Reference::of("qwen3.5").assert_batched(&folders.speculating(&format!("{SMALL} --shards 2")).on("2xA10G").ready());
}

/// With no drafts to wait for, each step is launched before the last one's tokens are read.
#[test]
fn a_head_takes_the_tokens_of_a_full_batch_from_the_device() {
    // A wrong key changes few drafts, so this takes several heads.
    for name in ["eagle3-narrow", "eagle3-whole-vocabulary", "eagle3-speculators", "deepseek-v3", "glm4-moe"] {
        let folders = Folders::named(name);
        let server = folders.speculating(&format!("--device cuda {FOUR_ROWS}")).on("1xH100").ready();
        Reference::of(name).assert_after_a_full_batch(&server);
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_head_drafts_what_its_makers_code_does() {
    let ways = ["", "--shards 2", "--shards 3 --collective copy", "--shards 2 --collective nccl", "--enforce-eager"];
    for (name, flags) in MTP.into_iter().chain(EAGLE3).zip(ways.into_iter().cycle()) {
        let (folders, reference) = (Folders::named(name), Reference::of(name));
        let server = folders.speculating(&format!("{SMALL} {flags}")).on("4xA10G").ready();
        reference.assert_batched(&server);
        reference.assert_alone(&server);
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn every_rank_s_head_takes_the_tokens_of_a_full_batch_from_its_device() {
    for name in ["glm4-moe", "eagle3-speculators"] {
        let folders = Folders::named(name);
        let server = folders.speculating(&format!("--device cuda {FOUR_ROWS} --shards 2")).on("2xA10G").ready();
        Reference::of(name).assert_after_a_full_batch(&server);
    }
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn sampling_gives_the_same_output_beside_a_quantised_head() {
    for name in ["eagle3", "glm4-moe"] {
        let (folders, flags) = (Folders::named(name), format!("{SMALL} --shards 2 --quantization int8"));
        let [plain, server] = [folders.plain(&flags), folders.speculating(&flags)].map(|it| it.on("2xA10G").ready());
        for more in [
            json!({"temperature": 0.3, "top_p": 0.8, "n": 2}),
            json!({"temperature": 1, "top_k": 2, "frequency_penalty": 0.1, "prompt_logprobs": 0}),
        ] {
            assert_same_reply(&plain, &server, &request(16, more), TOLERANCE.into());
        }
        Counts::of(&server).assert_some_accepted_and_some_rejected(name);
    }
}
