//! What is refused, and what `plan` and `/info` say.

use serde_json::json;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::checks::speculation::{Counts, Pair, assert_same_reply, request};
use shardwright_tests::encoder_decoders::encoder_decoder;
use shardwright_tests::group::nodes;
use shardwright_tests::server::serve;

use super::TOLERANCE;
use crate::assert_mentions;

#[test]
fn a_draft_that_does_not_match_is_refused_by_name() {
    let model = TinyModel::default().in_folder();
    let refusal = |draft: TinyModel, flags: &str| {
        let draft = draft.in_folder();
        serve(model.path(), &format!("--draft-model {} {flags}", draft.path().display())).refusal()
    };
    let other_size = TinyModel::default().with("vocab_size", 400);
    assert_mentions(&refusal(other_size, ""), &["the draft model has another vocabulary", "`vocab_size` is 400"]);

    let mut other_tokens = TinyModel::default();
    let vocab = &mut other_tokens.tokenizer["model"]["vocab"];
    (vocab["a"], vocab["b"]) = (vocab["b"].clone(), vocab["a"].clone());
    assert_mentions(
        &refusal(other_tokens, ""),
        &["cannot use the draft model /", "another vocabulary", r#"is "b", and the model's is "a""#],
    );

    let mut incomplete = TinyModel::default();
    incomplete.tensors.remove("model.norm.weight");
    assert_mentions(&refusal(incomplete, ""), &["cannot use the draft model", "model.norm.weight"]);
    assert_mentions(&refusal(encoder_decoder("t5"), ""), &["the draft model must be a decoder"]);
    assert_mentions(&refusal(TinyModel::default(), "--speculation eagle3"), &["no EAGLE-3 head"]);
    assert_mentions(&refusal(TinyModel::default(), "--speculation ngram"), &["takes no draft model"]);
    let document = json!({"version": 2, "shards": 1, "maxContextTokens": 64, "minConcurrentSequences": 1, "maxBatchTokens": 16, "maxBatchSequences": 2});
    let mut unplanned = serve(model.path(), &format!("--plan {document} --draft-model d")).start();
    assert_eq!(unplanned.wait(), 1);
    assert_mentions(&unplanned.termination_message(), &["the plan document has no room for --draft-model"]);
    for (flags, cause) in [
        ("--speculation draft", "needs --draft-model"),
        ("--speculation mtp", "needs a layer for multi-token prediction"),
        ("--speculation ngram --task embed", "not for task embed"),
        ("--speculation ngram --num-speculative-tokens 16", "from 1 to 15"),
        ("--always-speculate", "needs --speculation"),
        ("--draft-model ./nowhere", "cannot use the draft model ./nowhere"),
    ] {
        assert_mentions(&serve(model.path(), flags).refusal(), &[cause]);
    }
}

#[test]
fn info_has_the_method_the_draft_s_memory_and_the_times_that_the_lengths_follow() {
    let pair = Pair::of(TinyModel::default());
    let plain = pair.plain("").ready();
    let server = pair.plain(&format!("--draft-model {}", pair.draft.path().display())).ready();
    assert_same_reply(&plain, &server, &request(40, json!({"temperature": 1})), TOLERANCE);
    server.assert_within_plan();
    let [without, with] = [&plain, &server].map(|server| server.get("/info").1);
    assert!(without.get("speculation").is_none());
    let (speculation, rank) = (&with["speculation"], &with["plan"]["ranks"][0]);
    assert_eq!(
        [&speculation["method"], &speculation["active"], &speculation["notFor"]],
        [&json!("draft"), &json!(true), &json!(["beam search"])]
    );
    assert!(["model", "draft"].iter().all(|each| speculation["stepTimes"][each][0]["seconds"].as_f64() > Some(0.0)));
    // The draft has the model's shape.
    let plain_rank = &without["plan"]["ranks"][0];
    assert_eq!(
        [&rank["draftWeightBytes"], &rank["draftKvCacheBytes"]],
        [&plain_rank["weightBytes"], &plain_rank["kvCacheBytes"]]
    );
    assert_eq!(Counts::of(&plain), Counts { drafts: 0, draft_tokens: 0, accepted: 0 });
}

#[test]
fn pipeline_stages_serve_without_it_and_say_so() {
    let pair = Pair::of(TinyModel::default());
    let group = nodes(pair.model.path(), 2, &format!("--draft-model {}", pair.draft.path().display())).ready();
    assert_same_reply(&pair.plain("").ready(), &group, &request(20, json!({})), TOLERANCE);
    let (info, reason) = (group.get("/info").1, "the plan has pipeline stages, which cannot speculate");
    assert_eq!(info["speculation"], json!({"method": "draft", "active": false, "reason": reason}));
    assert!(info["plan"]["ranks"][0].get("draftWeightBytes").is_none());
    assert_eq!(Counts::of(&group).drafts, 0);
}
