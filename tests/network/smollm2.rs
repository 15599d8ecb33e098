//! Real weights give what transformers gives, on the CPU and on simulated GPUs.

use serde_json::{Value, json};
use shardwright_tests::reference::{Agreement, Search, cases, searches};
use shardwright_tests::server::serve;
use shardwright_tests::{CHAT, TOLERANCE, smollm2};

#[test]
fn real_weights_answer_in_openai_s_shapes() {
    let server = serve(smollm2(), "--served-model-name smol --served-model-name other --max-context 512").ready();
    assert_eq!(server.get("/v1/models").1["data"][1]["id"], "other");

    let question = json!([{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}]);
    let mut request = json!({"model": "other", "messages": question, "temperature": 0, "n": 1, "user": "me"});
    let (_, reply) = server.post(CHAT, &request);
    let answer = reply["choices"][0]["message"]["content"].as_str().unwrap();
    assert!(answer.contains("Paris") && !answer.contains("<|im_end|>"), "{reply}");
    assert_eq!(
        [&reply["object"], &reply["model"], &reply["choices"][0]["finish_reason"]],
        ["chat.completion", "other", "stop"]
    );

    request["stream_options"] = json!({"include_usage": true});
    let chunks: Vec<Value> = server.stream(CHAT, request).collect();
    let (usage, pieces) = chunks.split_last().unwrap();
    assert_eq!((&usage["usage"]["total_tokens"], &usage["choices"]), (&reply["usage"]["total_tokens"], &json!([])));
    assert_eq!(
        [&pieces[0]["object"], &pieces[0]["choices"][0]["delta"]["role"]],
        ["chat.completion.chunk", "assistant"]
    );
    assert_eq!(
        pieces.iter().map(|chunk| chunk["choices"][0]["delta"]["content"].as_str().unwrap()).collect::<String>(),
        answer
    );

    // Each of these characters takes more than one token.
    let japanese = json!({"prompt": "日本語 日本語 日本語 日本語", "temperature": 0, "max_tokens": 14});
    assert_eq!(server.streamed_texts(japanese).concat(), " 日本語 日本語");

    let counting = |stop| json!({"prompt": "1, 2, 3, 4, 5, 6,", "temperature": 0, "max_tokens": 9, "stop": stop});
    assert_eq!(server.streamed_texts(counting(json!(["none", ", 9"]))).concat(), " 7, 8");
    assert_eq!(server.complete(counting(json!(", 9")))["finish_reason"], "stop");
    let unfinished_stop = server.complete(counting(json!("9, never")));
    assert_eq!([&unfinished_stop["text"], &unfinished_stop["finish_reason"]], [" 7, 8, 9,", "length"]);
}

#[test]
fn smollm2_matches_the_reference_at_one_two_and_three_shards_alone_and_in_a_batch() {
    let cases = cases("smollm2-135m-instruct");
    for shards in 1..=3 {
        let server = serve(smollm2(), &format!("--device cpu --shards {shards}")).ready();
        Agreement::alone(&server, &cases).assert_within(TOLERANCE, 100);
        Agreement::batched(&server, &cases).assert_within(TOLERANCE, 100);
    }
}

#[test]
fn beam_searches_match_the_reference() {
    let server = serve(smollm2(), "--shards 2 --max-context 256").ready();
    Search::assert_all(&server, &searches("smollm2-135m-instruct"));
}

#[test]
fn smollm2_matches_the_reference_on_two_gpus() {
    let server =
        serve(smollm2(), "--device cuda --shards 2 --max-context 64 --max-batch-tokens 16").on("2xA10G").ready();
    let short = cases("smollm2-135m-instruct").into_iter().filter(|case| case.prompt_ids.len() < 50);
    Agreement::batched(&server, &short.map(|case| case.first(12)).collect::<Vec<_>>()).assert_within(TOLERANCE, 50);
    assert_eq!(server.get("/info").1["collective"], "nccl");
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn smollm2_matches_the_whole_reference_on_two_gpus() {
    let flags = "--device cuda --shards 2 --max-context 1024 --max-batch-tokens 64 --max-batch-sequences 8";
    let server = serve(smollm2(), flags).on("2xH100").ready();
    let cases = cases("smollm2-135m-instruct");
    Agreement::batched(&server, &cases).assert_within(TOLERANCE, 100);
    // The longest prompt again, as a short turn on a cached prefix.
    let longest = cases.into_iter().max_by_key(|case| case.prompt_ids.len()).unwrap();
    Agreement::alone(&server, &[longest]).assert_within(TOLERANCE, 1);
    assert!(server.metric("prefix_cache_hit_tokens_total") >= 752.0);
}
