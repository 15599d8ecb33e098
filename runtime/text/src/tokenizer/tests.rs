//! Compares with what transformers made of the files in `fixtures/`, which tests/reference/tokenizer_files.py writes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use shardwright_loader::{HubOptions, ModelFiles};
use tempfile::TempDir;

use crate::fuzz::memory;
use crate::{
    Constraint, Conversation, Detokenizer, EncodedInput, Framing, GrammarSource, InputOptions, SpecialTokens,
    TargetLanguage, TextConfig, TextProcessor, Wanted, bad_word_tokens,
};

const WHOLE: InputOptions = InputOptions {
    src_lang: None,
    tgt_lang: None,
    add_special_tokens: true,
    max_tokens: usize::MAX,
    counts_excess: true,
};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

fn cases() -> Vec<Value> {
    let lines = fs::read_to_string(fixture("cases.jsonl")).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn case(name: &str) -> Value {
    cases().into_iter().find(|case| case["name"] == name).unwrap()
}

fn lay_out(case: &Value) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, own) in case["files"].as_object().unwrap() {
        fs::copy(fixture(own.as_str().unwrap()), folder.path().join(name)).unwrap();
    }
    fs::write(folder.path().join("config.json"), json!({"model_type": case["model_type"]}).to_string()).unwrap();
    fs::write(folder.path().join("tokenizer_config.json"), case["settings"].to_string()).unwrap();
    folder
}

fn load(folder: &Path) -> Result<TextProcessor> {
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        let files = ModelFiles::open(folder.to_str().unwrap(), &HubOptions::default(), Box::new(|_, _, _| ())).await?;
        TextProcessor::load(&files, 400, &TextConfig::default()).await
    })
}

fn processor(name: &str) -> TextProcessor {
    load(lay_out(&case(name)).path()).unwrap()
}

fn encode(text: &TextProcessor, input: &str, options: InputOptions) -> EncodedInput {
    text.encode_input(input, options, &memory()).unwrap()
}

fn ids(ids: &Value) -> Vec<u32> {
    serde_json::from_value(ids.clone()).unwrap()
}

/// Where `text` differs from transformers.
fn differences(text: &TextProcessor, case: &Value) -> Vec<String> {
    let mut found = Vec::new();
    for input in case["inputs"].as_array().unwrap() {
        let max_tokens = input["max_tokens"].as_u64().map_or(usize::MAX, |limit| limit as usize);
        let (first, src_lang) = (input["text"].as_str().unwrap(), input["src_lang"].as_str());
        let options = InputOptions { src_lang, max_tokens, add_special_tokens: input["bare"] != true, ..WHOLE };
        let own = match input["second"].as_str() {
            Some(second) => text.encode_pair(first, second, max_tokens, &memory()).unwrap(),
            None => encode(text, first, options),
        };
        let segment = input["segment"].as_u64().map_or(own.tokens.len(), |start| start as usize);
        if own.tokens != ids(&input["ids"]) || own.second_segment != segment {
            found.push(format!("{}: {input} gave {own:?}", case["name"]));
        }
    }
    for output in case["outputs"].as_array().unwrap() {
        let mut detokenizer = Detokenizer::new(text.vocabulary.clone(), &[], SpecialTokens::Within([].into()));
        let streamed = String::from_iter(ids(&output["ids"]).into_iter().map(|id| detokenizer.push(id).unwrap()));
        let own = streamed + &detokenizer.pending().unwrap();
        if output["text"] != own {
            found.push(format!("{}: {output} gave {own:?}", case["name"]));
        }
    }
    if let Some(code) = case["target"][0].as_str() {
        let kind = if case["name"] == "mbart" { TargetLanguage::DecoderStart } else { TargetLanguage::FirstToken };
        let own = text.languages().unwrap().target(code).unwrap();
        if own != kind(case["target"][1].as_u64().unwrap() as u32) {
            found.push(format!("{}: {} gave {own:?}", case["name"], case["target"]));
        }
    }
    found
}

#[test]
fn each_kind_of_tokenizer_gives_the_ids_and_the_text_of_transformers() {
    let found = Vec::from_iter(cases().iter().flat_map(|case| differences(&load(lay_out(case).path()).unwrap(), case)));
    assert!(found.is_empty(), "{}", found.join("\n"));
}

#[test]
fn a_tokenizer_json_gives_the_same_as_the_files_that_it_was_made_from() {
    for case in cases() {
        let (folder, own) = (lay_out(&case), processor(case["name"].as_str().unwrap()));
        if own.vocabulary.segmenter.is_none() {
            case["files"].as_object().unwrap().keys().for_each(|name| fs::write(folder.path().join(name), "").unwrap());
            own.vocabulary.tokenizer.save(folder.path().join("tokenizer.json"), false).unwrap();
            assert_eq!(differences(&load(folder.path()).unwrap(), &case), [""; 0]);
        }
    }
}

#[test]
fn add_eos_token_ends_an_embedders_input_and_leaves_a_prompt_alone() {
    let mut case = case("e5-mistral");
    let folder = lay_out(&case);
    case["settings"]["add_eos_token"] = false.into();
    let without_end = load(lay_out(&case).path()).unwrap();
    without_end.vocabulary.tokenizer.save(folder.path().join("tokenizer.json"), false).unwrap();
    fs::write(folder.path().join("special_tokens_map.json"), r#"{"eos_token": "</s>"}"#).unwrap();

    let text = load(folder.path()).unwrap();
    assert_eq!(differences(&text, &case), [""; 0]);
    let prompt = text.encode("cat", true, Wanted::First(99), &memory()).unwrap();
    assert!(prompt.spans.iter().map(|span| span.token).eq(encode(&without_end, "cat", WHOLE).tokens));
}

#[test]
fn line_ends_and_a_byte_order_mark_change_nothing() {
    for (name, file) in [("bert", "vocab.txt"), ("bart", "merges.txt"), ("blenderbot-small", "merges.txt")] {
        let (case, folder) = (case(name), lay_out(&case(name)));
        let lines = fs::read_to_string(folder.path().join(file)).unwrap();
        fs::write(folder.path().join(file), format!("\u{feff}{}", lines.replace('\n', "\r\n"))).unwrap();
        assert_eq!(differences(&load(folder.path()).unwrap(), &case), [""; 0]);
    }
}

#[test]
fn a_long_input_is_cut_and_counted_only_so_far() {
    let (right, left, options) = (processor("bert"), processor("bert-cased"), InputOptions { max_tokens: 4, ..WHOLE });
    assert_eq!((right.max_length, left.max_length), (Some(512), None));
    let counted = encode(&right, &"a ".repeat(20_000), options);
    assert_eq!((counted.tokens.len(), counted.length, counted.is_counted), (4, 20_002, true));

    let long = format!("i , {}. s", "a.".repeat(50_000));
    for (text, kept) in [(&right, "i ,"), (&left, ". s")] {
        let cut = encode(text, &long, options);
        assert_eq!(cut.tokens, encode(text, kept, WHOLE).tokens);
        assert!(!cut.is_counted && (65_000..100_000).contains(&cut.length));
    }
    let uncounted = encode(&right, &long, InputOptions { counts_excess: false, ..options });
    assert_eq!((uncounted.tokens, uncounted.length), (encode(&right, "i ,", WHOLE).tokens, 5));

    let (shorter, longer) = ("a ".repeat(20_000), "i ".repeat(30_000));
    for (first, second, second_segment) in [(&shorter, &longer, 3), (&longer, &shorter, 4)] {
        assert_eq!(right.encode_pair(first, second, 6, &memory()).unwrap().second_segment, second_segment);
    }
    let error = right.encode_pair("a", "a", 2, &memory()).unwrap_err();
    assert!(error.to_string().contains("no room for the 3 special tokens"), "{error}");
}

#[test]
fn tokenizing_takes_no_more_memory_than_it_reserves() {
    for name in ["bert", "blenderbot-small", "marian", "nllb"] {
        // Just past a power of two, where vectors have the most spare room.
        let (text, input) = (processor(name), "'".repeat(2049));
        let peak = shardwright_engine::allocator::measure(|| encode(&text, &input, WHOLE)).1.peak;
        assert!(peak <= input.len() * crate::encoder::memory_per_byte(&text.vocabulary.tokenizer), "{name}: {peak}");
    }
}

#[test]
fn languages_are_checked() {
    let refusal = |name, options| processor(name).encode_input("cat", options, &memory()).unwrap_err().to_string();
    let french = InputOptions { src_lang: Some("fr"), ..WHOLE };
    assert!(refusal("mbart-50", french).starts_with("this model has no language \"fr\"; it has fr_XX, af_ZA"));
    assert!(refusal("m2m-100", InputOptions { tgt_lang: Some("xx"), ..WHOLE }).contains("no language \"xx\""));
    assert!(refusal("marian", french).contains("not told the source language"));
    assert!(refusal("t5", french).contains("not multilingual"));

    let nllb = processor("nllb");
    let languages = nllb.languages().unwrap();
    assert_eq!(languages.default_target(), Some("deu_Latn"));
    assert_eq!(languages.target("FRA_latn").unwrap(), languages.target("fra_Latn").unwrap());
    assert!(languages.check("<mask>").is_err());
}

#[test]
fn marian_is_told_its_target_language_in_the_input() {
    let (text, options) = (processor("marian"), InputOptions { tgt_lang: Some("fra"), ..WHOLE });
    assert_eq!(text.languages().unwrap().target("fra").unwrap(), TargetLanguage::InInput);
    for input in ["the cat", ">>fra<< the cat"] {
        assert_eq!(encode(&text, input, options).tokens, encode(&text, ">>fra<< the cat", WHOLE).tokens);
    }
    assert!(text.encode_input(">>deu<< the cat", options, &memory()).is_err());
}

#[test]
fn marians_bad_words_are_in_the_target_vocabulary() {
    let text = processor("marian-separate");
    let words = bad_word_tokens(&text.vocabulary, &["Straße".into()]).unwrap();
    assert_eq!(text.vocabulary.decode(&words[0]).unwrap(), "Straße");
}

#[test]
fn blenderbot_chats_without_a_template() {
    for (name, end) in [("blenderbot", "</s>"), ("blenderbot-small", "__end__")] {
        let turns = [("user", "Hi."), ("assistant", "Hello."), ("user", "Well?")];
        let conversation = Conversation {
            messages: turns.map(|(role, content)| json!({"role": role, "content": content})).into(),
            tools: Vec::new(),
            add_generation_prompt: true,
            continue_final_message: false,
            variables: Default::default(),
        };
        let prompt = processor(name).chat().unwrap().render(conversation, &memory()).unwrap();
        assert_eq!(prompt, format!(" Hi.  Hello.   Well?{end}"));
    }
}

#[test]
fn a_chat_has_the_special_tokens_once_and_keeps_its_end() {
    let (text, bare) = (processor("bert"), InputOptions { add_special_tokens: false, ..WHOLE });
    for (opening, closing) in [("", ""), ("[CLS]", ""), ("", "[SEP]"), ("[CLS]", "[SEP]")] {
        for (repeats, max_tokens, kept) in [(1, 9, "i a , s"), (1, 6, "i a , s"), (1, 5, "a , s"), (20_000, 4, ", s")] {
            let prompt = format!("{opening}i {}, s{closing}", "a ".repeat(repeats));
            let chat = text.encode_chat_input(&prompt, InputOptions { max_tokens, ..bare }, &memory()).unwrap();
            assert_eq!((chat.tokens, chat.length), (encode(&text, kept, WHOLE).tokens, repeats + 5));
        }
    }
}

#[test]
fn a_chat_has_its_language_once_even_if_it_is_cut() {
    let chat =
        |text: &TextProcessor, prompt, options| text.encode_chat_input(prompt, options, &memory()).unwrap().tokens;
    let (text, german) = (processor("m2m-100"), InputOptions { src_lang: Some("de"), ..WHOLE });
    assert_eq!(chat(&text, "__de__the cat</s>", german), encode(&text, "the cat", german).tokens);

    let (text, prompt) = (processor("marian"), ">>fra<< the cat is on the mat");
    let (whole, cut) = (encode(&text, prompt, WHOLE).tokens, InputOptions { max_tokens: 3, ..WHOLE });
    assert_eq!(chat(&text, prompt, WHOLE), whole);
    assert_eq!(chat(&text, prompt, cut), [&whole[..1], &whole[whole.len() - 2..]].concat());
}

#[test]
fn a_grammar_is_refused_where_tokens_do_not_spell_their_text() {
    let compile = |name| {
        let text = processor(name);
        let source = GrammarSource::new(Constraint::Regex("cat".into()), &Framing::default(), &text.vocabulary);
        text.compile(&source.unwrap()).map(drop)
    };
    assert!(compile("blenderbot-small").unwrap_err().to_string().contains("cannot follow a grammar"));
    assert!(compile("bert").unwrap_err().to_string().contains("generates no text"));
    compile("marian").unwrap();
}

#[test]
fn a_multimodal_config_may_have_its_end_tokens_only_for_the_text_model() {
    let folder = lay_out(&case("tekken"));
    fs::write(folder.path().join("config.json"), r#"{"text_config": {"eos_token_id": [5, 6]}}"#).unwrap();
    assert_eq!(load(folder.path()).unwrap().end_tokens, [2, 5, 6].into());
}

#[test]
fn a_missing_or_damaged_file_is_named() {
    let model = fs::read(fixture("unigram.model")).unwrap();
    let pointer = b"version https://git-lfs.github.com/spec/v1\n";
    for (name, file, bytes, cause) in [
        ("t5", "spiece.model", None, "has no tokenizer.json or spiece.model"),
        ("marian", "target.spm", None, "has no target.spm"),
        ("marian", "target.spm", Some(&pointer[..]), "Git LFS pointer"),
        ("marian", "source.spm", Some(&model[..model.len() - 1]), "truncated"),
        ("marian", "vocab.json", Some(b"[]"), "must map tokens"),
        ("marian", "vocab.json", Some(b"{}"), "lacks the token <unk>"),
        ("xlm-roberta", "sentencepiece.bpe.model", Some(b""), "not a SentencePiece model"),
        ("bart", "merges.txt", Some(b"t h\nthe"), "line 2"),
        ("bart", "merges.txt", Some(b"z z"), "lacks the merge"),
        ("bert", "vocab.txt", Some(b"a"), "lacks the token [UNK]"),
        ("kimi", "tiktoken.model", None, "has no tokenizer.json or tiktoken.model"),
        ("kimi", "tiktoken.model", Some(b"YQ== 0\nYg== 2"), "the rank 1"),
        ("kimi", "tiktoken.model", Some(b"a? 0"), "not in base64"),
        ("kimi", "tiktoken.model", Some(b"YQ== 0"), "does not follow the 1 ranks"),
        ("tekken", "tekken.json", Some(b"{}"), "missing field `config`"),
    ] {
        let folder = lay_out(&case(name));
        let path = folder.path().join(file);
        bytes.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
        let error = format!("{:#}", load(folder.path()).err().unwrap());
        assert!(error.contains(file) && error.contains(cause), "{error}");
    }
}

#[test]
fn a_sentencepiece_model_that_ends_anywhere_is_refused() {
    let model = fs::read(fixture("unigram.model")).unwrap();
    assert!((0..model.len()).all(|length| super::sentencepiece::SentencePiece::parse(&model[..length]).is_err()));
}
