//! What the API does for an encoder-decoder model: defaults, languages, long input, and refusals.

use serde_json::{Value, json};
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::encoder_decoders::{MAX_LENGTH, encoder_decoder};
use shardwright_tests::server::{Server, serve};

use crate::{CHAT, MESSAGES, RESPONSES, TEXT, assert_mentions, with};

const PROMPT: &str = "the cat is on the mat";
const GENERATION_CONFIG: &str = "generation_config.json";

fn start(model: TinyModel, flags: &str) -> Server {
    serve(model.in_folder().path(), flags).ready()
}

fn request(more: Value) -> Value {
    with(json!({"prompt": PROMPT, "return_token_ids": true}), more)
}

fn ids(choice: &Value, name: &str) -> Vec<u32> {
    serde_json::from_value(choice[name].clone()).unwrap()
}

fn output(server: &Server, more: Value) -> Vec<u32> {
    ids(&server.complete(request(more)), "token_ids")
}

fn input(server: &Server, more: Value) -> Vec<u32> {
    ids(&server.complete(request(with(json!({"max_tokens": 2}), more))), "prompt_token_ids")
}

fn tgi(server: &Server, parameters: Value) -> (u16, Value) {
    server.post("/generate", json!({"inputs": PROMPT, "parameters": with(json!({"details": true}), parameters)}))
}

fn tgi_output(server: &Server, parameters: Value) -> Vec<u32> {
    let (status, reply) = tgi(server, parameters);
    assert_eq!(status, 200, "{reply}");
    reply["details"]["tokens"].as_array().unwrap().iter().map(|token| token["id"].as_u64().unwrap() as u32).collect()
}

fn token(server: &Server, text: &str) -> u32 {
    ids(&server.reply("/tokenize", json!({"prompt": text, "add_special_tokens": false})), "tokens")[0]
}

#[track_caller]
fn assert_refused(server: &Server, more: Value, phrases: &[&str]) {
    let (status, reply) = server.post(TEXT, request(more));
    assert_eq!(status, 400, "{reply}");
    assert_mentions(reply["error"]["message"].as_str().unwrap(), phrases);
}

#[test]
fn the_checkpoints_defaults_equal_the_same_fields_in_a_request() {
    let bart = encoder_decoder("bart");
    let (own, bare) = (start(bart.clone(), ""), start(bart.clone(), "--generation-config vllm"));
    let fields = json!({
        "forced_bos_token_id": 0, "forced_eos_token_id": 2, "num_beams": 4, "length_penalty": 2.0,
        "early_stopping": true, "no_repeat_ngram_size": 3,
    });
    let lengths = json!({"min_new_tokens": 5, "max_new_tokens": 14});
    let defaults = with(with(fields.clone(), lengths.clone()), json!({"decoder_start_token_id": 2}));
    assert_eq!(own.get("/info").1["samplingDefaults"], defaults);

    let expected = output(&own, json!({}));
    assert_eq!(output(&bare, with(fields.clone(), json!({"min_tokens": 5, "max_tokens": 14}))), expected);
    assert_eq!(tgi_output(&bare, with(fields, lengths)), expected);
    assert_eq!(tgi_output(&own, json!({})), expected);
    let off = json!({
        "forced_bos_token_id": -1, "forced_eos_token_id": -1, "num_beams": 1, "no_repeat_ngram_size": 0,
        "min_tokens": 0, "max_tokens": 20,
    });
    assert_eq!(output(&own, off), output(&bare, json!({"max_tokens": 20})));
    assert_ne!(output(&bare, json!({"max_tokens": 14})), expected);

    let mut old = bart;
    let top_level = old.other_files.remove(GENERATION_CONFIG).unwrap();
    assert_eq!(start(old.with_all(top_level), "").get("/info").1["samplingDefaults"], defaults);
}

#[test]
fn sampling_takes_the_place_of_default_beams_and_a_temperature_of_0_does_not() {
    let server = start(encoder_decoder("bart"), "");
    let (searched, greedy) = (output(&server, json!({})), output(&server, json!({"num_beams": 1})));
    assert_ne!(searched, greedy);
    for same in [json!({"temperature": 0}), json!({"temperature": 0, "top_p": 0.5}), json!({"top_p": 1})] {
        assert_eq!((output(&server, same.clone()), tgi_output(&server, same)), (searched.clone(), searched.clone()));
    }
    assert_eq!(output(&server, json!({"use_beam_search": true})), searched);
    assert_eq!(output(&server, json!({"top_k": 1})), greedy);
    for sampling in [json!({"temperature": 1.5}), json!({"top_p": 0.99}), json!({"do_sample": true})] {
        let seeded = |seed: u64| with(sampling.clone(), json!({"seed": seed}));
        assert_ne!(output(&server, seeded(1)), output(&server, seeded(2)), "{sampling}");
        assert_eq!(tgi_output(&server, seeded(1)), output(&server, seeded(1)), "{sampling}");
    }

    let server = start(encoder_decoder("bart"), r#"--override-generation-config {"do_sample":true}"#);
    assert_ne!(output(&server, json!({"seed": 1})), output(&server, json!({"seed": 2})));
    assert_eq!(output(&server, json!({"do_sample": false})), searched);
    assert_eq!(output(&server, json!({"num_beams": 4})), searched);
}

#[test]
fn lengths_come_from_the_request_then_the_checkpoint_then_the_context() {
    let server = start(encoder_decoder("bart"), "");
    let short = output(&server, json!({"max_tokens": 3}));
    assert_eq!((short.len(), short[0], short[2]), (3, 0, 2));
    assert_eq!(tgi_output(&server, json!({"max_new_tokens": 3})), short);
    assert_eq!(output(&server, json!({"min_tokens": 20})).len(), 20);
    assert_eq!(tgi_output(&server, json!({"min_tokens": 20})).len(), 20);
    assert_refused(&server, json!({"min_tokens": 4, "max_tokens": 3}), &["`max_tokens`", "at least 4"]);
    assert_refused(&server, json!({"max_tokens": MAX_LENGTH}), &["`max_tokens`", "context of 160"]);

    let reply = server.reply(TEXT, json!({"prompt": vec![PROMPT; 16]}));
    assert_eq!(reply["choices"].as_array().unwrap().len(), 16);
    assert_eq!(reply["usage"]["prompt_tokens"], 16 * input(&server, json!({})).len());

    let server = start(encoder_decoder("t5"), "--max-context 40");
    assert_eq!(output(&server, json!({"ignore_eos": true})).len(), 39);
    let choice = server.complete(request(json!({"max_tokens": 9, "ignore_eos": true, "skip_special_tokens": false})));
    assert_eq!(choice["text"], server.reply("/detokenize", json!({"tokens": choice["token_ids"]}))["prompt"]);
}

#[test]
fn long_input_is_refused_with_both_lengths_unless_it_may_be_cut() {
    let server = start(encoder_decoder("bart"), "");
    let text = format!("{PROMPT} ").repeat(40);
    let all = ids(&server.reply("/tokenize", json!({"prompt": text})), "tokens");
    let lengths = [format!("{} tokens", all.len()), format!("limit of {MAX_LENGTH}")];
    let lengths = lengths.each_ref().map(String::as_str);
    for prompt in [json!(text), json!(all)] {
        assert_refused(&server, json!({"prompt": prompt}), &lengths);
        for (asked, kept) in [(-1, MAX_LENGTH), (9999, MAX_LENGTH), (7, 7)] {
            let cut = input(&server, json!({"prompt": prompt, "truncate_prompt_tokens": asked}));
            assert_eq!(cut, [&all[..kept - 1], &[2]].concat());
        }
    }
    let (status, reply) = server.post("/generate", json!({"inputs": text}));
    assert_eq!(status, 422);
    assert_mentions(&reply.to_string(), &lengths);
    let of_tgi = server.reply("/generate", json!({"inputs": text, "parameters": {"truncate": 7}}));
    assert_eq!(of_tgi["generated_text"], server.complete(json!({"prompt": text, "truncate_prompt_tokens": 7}))["text"]);
}

#[test]
fn blenderbot_chats_in_each_dialect_and_a_long_chat_keeps_its_end() {
    let server = start(encoder_decoder("blenderbot"), "");
    let chat = json!({"messages": [{"role": "user", "content": PROMPT}]});
    let expected = server.complete(json!({"prompt": format!(" {PROMPT}")}))["text"].take();
    assert_eq!(server.chat(chat.clone())["message"]["content"], expected);
    assert_eq!(server.reply(RESPONSES, json!({"input": PROMPT}))["output"][0]["content"][0]["text"], expected);
    assert_eq!(server.reply(MESSAGES, with(chat.clone(), json!({"max_tokens": 13})))["content"][0]["text"], expected);
    assert_eq!(server.reply(MESSAGES, with(chat.clone(), json!({"max_tokens": 2})))["usage"]["output_tokens"], 2);
    let continued = server.post(CHAT, with(chat, json!({"continue_final_message": true})));
    assert_mentions(&continued.1.to_string(), &["cannot continue the final message"]);

    let long = json!({"messages": [{"role": "user", "content": "a dog ".repeat(200) + PROMPT}]});
    let all = ids(&server.reply("/tokenize", long.clone()), "tokens");
    assert_mentions(&server.post(CHAT, long.clone()).1.to_string(), &[&format!("{} tokens", all.len())]);
    let cut = server.chat(with(long, json!({"truncate_prompt_tokens": -1, "return_token_ids": true})));
    assert_eq!(ids(&cut, "prompt_token_ids"), all[all.len() - MAX_LENGTH..]);
}

#[test]
fn a_chat_template_need_not_write_the_special_tokens() {
    let server = start(encoder_decoder("nllb"), "--chat-template {{messages[0].content}}");
    let options = json!({"src_lang": "deu_Latn", "tgt_lang": "fra_Latn", "return_token_ids": true, "max_tokens": 2});
    let chat = with(options.clone(), json!({"messages": [{"role": "user", "content": PROMPT}]}));
    let whole = input(&server, options);
    assert_eq!(ids(&server.chat(chat.clone()), "prompt_token_ids"), whole);
    let counted = server.reply("/v1/messages/count_tokens", json!({"messages": chat["messages"]}));
    assert_eq!(counted["input_tokens"], whole.len());
    let cut = ids(&server.chat(with(chat, json!({"truncate_prompt_tokens": 4}))), "prompt_token_ids");
    assert_eq!(cut, [&whole[..1], &whole[whole.len() - 3..]].concat());
}

#[test]
fn a_bad_word_may_begin_with_the_start_token() {
    let server = start(encoder_decoder("t5"), "");
    let ask = |bad_words: Value| {
        output(&server, json!({"decoder_start_token_id": 0, "num_beams": 1, "bad_words_ids": bad_words}))[0]
    };
    let first = ask(Value::Null);
    assert_eq!(ask(json!([[5, first]])), first);
    assert_ne!(ask(json!([[0, first]])), first);
}

#[test]
fn a_multilingual_model_needs_a_target_from_the_request_or_the_checkpoint() {
    let server = start(encoder_decoder("nllb"), "");
    let [german, french] = ["deu_Latn", "fra_Latn"].map(|code| token(&server, code));
    let languages = json!({"src_lang": "deu_Latn", "tgt_lang": "fra_Latn"});
    let translated = output(&server, languages.clone());
    assert_eq!((input(&server, languages.clone())[0], translated[0]), (german, french));
    assert_eq!(tgi_output(&server, languages.clone()), translated);
    assert_eq!(output(&server, json!({"src_lang": "deu_Latn", "forced_bos_token_id": french})), translated);
    assert!(!server.complete(request(languages.clone()))["text"].as_str().unwrap().starts_with("fra_Latn"));
    for (more, phrases) in [
        (json!({}), ["`tgt_lang`", "is required"]),
        (json!({"tgt_lang": "fr"}), ["`tgt_lang`", "fra_Latn"]),
        (json!({"tgt_lang": "fra_Latn", "src_lang": "xx"}), ["`src_lang`", "deu_Latn"]),
        (json!({"tgt_lang": "fra_Latn", "forced_bos_token_id": german}), ["`forced_bos_token_id`", "`tgt_lang`"]),
        (with(languages.clone(), json!({"prompt": [5, 2]})), ["`src_lang`", "token ids"]),
        (with(languages.clone(), json!({"add_special_tokens": false})), ["`src_lang`", "`add_special_tokens`"]),
    ] {
        assert_refused(&server, more, &phrases);
    }
    let server = start(encoder_decoder("nllb"), &format!("--override-generation-config {languages}"));
    assert_eq!(output(&server, json!({})), translated);
    assert_eq!(output(&server, json!({"tgt_lang": "deu_Latn"}))[0], german);

    let server = start(encoder_decoder("mbart"), "");
    assert_refused(&server, json!({}), &["`tgt_lang`", "is required"]);
    let (translated, french) = (output(&server, json!({"tgt_lang": "fr_XX"})), token(&server, "fr_XX"));
    assert_eq!(output(&server, json!({"decoder_start_token_id": french})), translated);
    let mut to_french = encoder_decoder("mbart");
    to_french.other_files.get_mut(GENERATION_CONFIG).unwrap()["decoder_start_token_id"] = french.into();
    assert_eq!(output(&start(to_french, ""), json!({})), translated);
}

#[test]
fn marians_target_may_be_a_field_or_start_the_prompt() {
    let mut model = encoder_decoder("marian");
    let vocabulary = model.tokenizer["model"]["vocab"].as_object_mut().unwrap();
    let codes = [">>fra<<", ">>deu<<"].map(|code| {
        let id = vocabulary.len();
        vocabulary.insert(code.into(), id.into());
        (code, id)
    });
    let added = model.tokenizer["added_tokens"].as_array_mut().unwrap();
    added.extend(codes.map(|(code, id)| with(added[0].clone(), json!({"id": id, "content": code}))));
    model.settings["tokenizer_class"] = "MarianTokenizer".into();
    let server = start(model, "");

    let expected = input(&server, json!({"tgt_lang": "fra"}));
    assert_eq!(expected[0] as usize, codes[0].1);
    for prompt in [json!(format!(">>fra<< {PROMPT}")), json!(expected)] {
        assert_eq!(input(&server, json!({"prompt": prompt})), expected);
    }
    assert_refused(&server, json!({}), &["`tgt_lang`", "is required"]);
    assert_refused(&server, json!({"prompt": expected, "tgt_lang": "fra"}), &["`tgt_lang`", "token ids"]);
}

#[test]
fn what_makes_no_sense_is_refused_by_name() {
    let server = start(encoder_decoder("bart"), "");
    for (more, phrases) in [
        (json!({"echo": true}), ["`echo`", "encoder-decoder"]),
        (json!({"prompt_logprobs": 0}), ["`prompt_logprobs`", "encoder-decoder"]),
        (json!({"tgt_lang": "fr"}), ["`tgt_lang`", "multilingual"]),
        (json!({"num_beams": 4, "temperature": 0.5}), ["`temperature`", "beam search"]),
        (json!({"num_beams": 4, "do_sample": true}), ["`do_sample`", "beam search"]),
        (json!({"repetition_penalty": 1.2}), ["`repetition_penalty`", "set `num_beams` to 1"]),
        (json!({"guided_choice": ["a"]}), ["`guided_choice`", "set `num_beams` to 1"]),
        (json!({"guided_choice": ["a"], "num_beams": 1}), ["`guided_choice`", "forced first token"]),
        (json!({"n": 5}), ["`num_beams`", "at least `n`"]),
        (json!({"forced_eos_token_id": 99_999}), ["`forced_eos_token_id`", "outside"]),
        (json!({"forced_bos_token_id": -2}), ["`forced_bos_token_id`", "-1 for none"]),
        (json!({"bad_words_ids": [[]]}), ["`bad_words_ids`", "empty"]),
        (json!({"prompt": [99_999]}), ["`prompt`", "outside"]),
    ] {
        assert_refused(&server, more, &phrases);
    }
    assert_mentions(&tgi(&server, json!({"decoder_input_details": true})).1.to_string(), &["decoder_input_details"]);
    let chat = server.post(CHAT, json!({"messages": [{"role": "user", "content": PROMPT}]}));
    assert_mentions(&chat.1.to_string(), &["use /v1/completions"]);

    let server = start(TinyModel::default(), "");
    assert_refused(
        &server,
        json!({"forced_bos_token_id": 1}),
        &["`forced_bos_token_id`", "only for an encoder-decoder"],
    );
    assert_mentions(
        &tgi(&server, json!({"num_beams": 2})).1.to_string(),
        &["`parameters.num_beams`: is not supported"],
    );
}

#[test]
fn a_default_that_cannot_be_applied_gets_a_warning() {
    let config = json!({
        "decoder_start_token_id": 0, "num_beams": 2, "repetition_penalty": 2.5, "suppress_tokens": [7], "typical_p": 1.0,
        "forced_eos_token_id": 99_999, "max_length": 5,
    });
    let server = start(encoder_decoder("t5").with_file(GENERATION_CONFIG, config), "");
    let log = server.log();
    assert_mentions(&log, &["`suppress_tokens` is not", "`repetition_penalty` is not", "`forced_eos_token_id`: token"]);
    assert!(!log.contains("typical_p"));
    assert_eq!(output(&server, json!({"ignore_eos": true})).len(), 4);
    let flag = r#"--override-generation-config {"num_beams":0}"#;
    assert_mentions(&serve(encoder_decoder("t5").in_folder().path(), flag).refusal(), &["`num_beams`", "at least 1"]);
}
