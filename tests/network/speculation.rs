//! With real weights, speculation is often right, and the output is still that of transformers.

use serde_json::json;
use shardwright_tests::checks::speculation::{Counts, assert_same_reply, request};
use shardwright_tests::reference::{Agreement, cases};
use shardwright_tests::server::serve;
use shardwright_tests::{TOLERANCE, fetch_model, smollm2};

#[test]
fn a_lookup_repeats_a_list_in_few_steps() {
    let [plain, server] = ["", "--speculation ngram --always-speculate"]
        .map(|flags| serve(smollm2(), &format!("--max-context 256 {flags}")).ready());
    let list = "pears, flour, rice, salt, honey, lemons, oats, beans, olives, tea. ";
    let repeat = request(24, json!({"prompt": format!("{list}{list}pears,")}));
    assert_same_reply(&plain, &server, &repeat, TOLERANCE.into());
    assert!(Counts::of(&server).accepted >= 18, "{:?}", Counts::of(&server));
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn a_smaller_model_drafts_for_a_larger_one() {
    let (model, cases) = (fetch_model("HuggingFaceTB/SmolLM2-360M-Instruct"), cases("smollm2-360m-instruct"));
    for flags in ["--always-speculate --num-speculative-tokens 3 --shards 2", ""] {
        let server = serve(&model, &format!("--draft-model {} {flags}", smollm2().display())).ready();
        Agreement::alone(&server, &cases).assert_within(TOLERANCE, 80);
        Agreement::batched(&server, &cases).assert_within(TOLERANCE, 80);
        server.assert_within_plan();
        let counts = Counts::of(&server);
        assert!(flags.is_empty() || counts.accepted > counts.draft_tokens / 3, "{counts:?}");
    }
}
