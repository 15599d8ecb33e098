//! Property tests of the dialects: arbitrary values for every parameter in the OpenAPI document.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Map, Value, json};
use shardwright_engine::MemoryBudget;
use shardwright_loader::ModelFiles;
use shardwright_tests::checkpoint::TinyModel;
use shardwright_tests::fuzz::{graft, seeded, values};
use shardwright_tests::with;
use shardwright_text::{TextConfig, TextProcessor};

use crate::anthropic::MessagesRequest;
use crate::body::{Body, JsonParser};
use crate::error::ApiError;
use crate::openai::{ChatCompletionRequest, CompletionRequest};
use crate::request::{GenerationRequest, MaxTokens, ModelInfo};
use crate::responses::ResponsesRequest;
use crate::tgi::GenerateRequest;
use crate::{RequestDefaults, limits, openapi};

const VOCABULARY: usize = 2000;
/// Keys and strings that the dialects recognise inside a parameter.
const WORDS: &str = "role content type text function name arguments parameters tool_calls json_schema schema value json \
                     json_object regex choice user assistant auto required never include_usage 7 tool_use tool_result \
                     enabled budget_tokens effort none format function_call call_id namespace tools";
/// The schemas of the dialects' parameters.
const DIALECTS: [&str; 5] =
    ["CompletionRequest", "ChatCompletionRequest", "ResponsesRequest", "MessagesRequest", "GenerateParameters"];

static SCHEMAS: LazyLock<Value> = LazyLock::new(|| openapi::document()["components"]["schemas"].take());

static TEXT: LazyLock<TextProcessor> = LazyLock::new(|| {
    let folder = TinyModel::default().in_folder();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let files = ModelFiles::open(folder.path().to_str().unwrap(), &Default::default(), Box::new(|_, _, _| ()))
            .await
            .unwrap();
        TextProcessor::load(&files, VOCABULARY, &TextConfig::default()).await.unwrap()
    })
});

/// Those of a decoder-only model, and of an encoder-decoder model that searches.
static DEFAULTS: LazyLock<[RequestDefaults; 2]> = LazyLock::new(|| {
    let config = json!({"decoder_start_token_id": 2, "num_beams": 4, "min_length": 20, "top_k": 5});
    [
        RequestDefaults::new(&Value::Null, Map::new(), Map::new()).unwrap(),
        RequestDefaults::of_encoder_decoder(config.as_object().unwrap().clone(), Map::new(), Map::new(), &TEXT)
            .unwrap(),
    ]
});

fn documented(dialect: &str) -> Vec<(&'static String, &'static Value)> {
    SCHEMAS[dialect]["properties"].as_object().unwrap().iter().collect()
}

fn body(bytes: &[u8]) -> Result<Body, ApiError> {
    Body::parse(bytes, &JsonParser::new(&MemoryBudget::new(1 << 30).reservation())?)
}

fn parse(dialect: &str, parameters: Value) -> Result<GenerationRequest, ApiError> {
    parse_with(&RequestDefaults::new(&Value::Null, Map::new(), Map::new()).unwrap(), dialect, parameters)
}

fn parse_with(defaults: &RequestDefaults, dialect: &str, parameters: Value) -> Result<GenerationRequest, ApiError> {
    let messages = json!([{"role": "user", "content": "a"}]);
    let whole = match dialect {
        "CompletionRequest" => with(json!({"prompt": "a"}), parameters),
        "ChatCompletionRequest" => with(json!({"messages": messages}), parameters),
        "ResponsesRequest" => with(json!({"input": "a"}), parameters),
        "MessagesRequest" => with(json!({"messages": messages, "max_tokens": 9}), parameters),
        _ => json!({"inputs": "a", "parameters": parameters}),
    };
    let (model, mut body) = (ModelInfo { text: &TEXT, defaults, context: 99 }, body(whole.to_string().as_bytes())?);
    Ok(match dialect {
        "CompletionRequest" => body.read::<CompletionRequest>()?.parse(&model, &body.parser)?.request,
        "ChatCompletionRequest" => body.read::<ChatCompletionRequest>()?.parse(&model, &body.parser)?.request,
        "ResponsesRequest" => body.read::<ResponsesRequest>()?.parse(&model, &body.parser)?.0,
        "MessagesRequest" => body.read::<MessagesRequest>()?.parse(&model, &body.parser)?.0,
        _ => body.read::<GenerateRequest>()?.parse(None, &model, &body.parser)?.0,
    })
}

fn refusal(dialect: &str, name: &str, value: Value) -> String {
    parse(dialect, json!({name: value})).err().map(|error| error.to_string()).unwrap_or_default()
}

fn param(error: &ApiError) -> String {
    json!(error.for_openai())["error"]["param"].as_str().unwrap().into()
}

/// For each chat API, a request that has every kind of nested value.
fn conversations() -> [(&'static str, Value); 3] {
    let (text, schema) = (json!([{"type": "text", "text": "a"}]), json!({"type": "object"}));
    let call = json!({"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let of_chat = json!({
        "messages": [{"role": "assistant", "content": text, "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    });
    let of_responses = json!({
        "input": [
            {"role": "user", "content": text},
            {"type": "reasoning", "summary": text},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": text},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": schema}]}],
        "text": {"format": {"type": "json_schema", "schema": schema}},
        "reasoning": {"effort": "low"},
    });
    let of_messages = json!({
        "system": text,
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": text}]},
        ],
        "tools": [{"name": "f", "input_schema": schema}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
    });
    [(DIALECTS[1], of_chat), (DIALECTS[2], of_responses), (DIALECTS[3], of_messages)]
}

#[test]
fn every_documented_parameter_is_known_and_has_its_documented_range() {
    for dialect in DIALECTS {
        assert!(refusal(dialect, "unheard_of", json!(1)).contains("unheard_of`: is not supported"));
        assert_eq!(refusal(dialect, "unheard_of", Value::Null), "");
        for (name, schema) in documented(dialect) {
            let of_nonsense = refusal(dialect, name, json!([[0.5]]));
            let takes_anything = ["type", "anyOf", "$ref", "enum"].iter().all(|key| schema.get(key).is_none());
            assert!(takes_anything || of_nonsense.contains(name), "{name}: {of_nonsense}");
            assert!(!of_nonsense.ends_with("`: is not supported"), "{name}: {of_nonsense}");
            if let Some(most) = schema["maximum"].as_f64().filter(|most| *most < 1e9).map(|most| most as i64) {
                assert!(!refusal(dialect, name, json!(most)).contains("must be"), "{name}");
                assert!(refusal(dialect, name, json!(most + 1)).contains("must be"), "{name}");
            }
        }
    }
}

#[test]
fn an_error_names_the_innermost_field() {
    let [chat, responses, messages] = conversations();
    let cases = [
        (&chat, "/messages/0/content/0/text", "messages[0].content[0].text"),
        (&chat, "/messages/0/tool_calls/0/function/name", "messages[0].tool_calls[0].function.name"),
        (&chat, "/tools/0/function/name", "tools[0].function.name"),
        (&chat, "/tool_choice/function/name", "tool_choice.function.name"),
        (&chat, "/response_format/json_schema/schema", "response_format.json_schema.schema"),
        (&responses, "/input/3/output/0/type", "input[3].output[0].type"),
        (&responses, "/tools/0/tools/0/name", "tools[0].tools[0].name"),
        (&messages, "/messages/1/content/0/content/0/text", "messages[1].content[0].content[0].text"),
        (&messages, "/thinking/budget_tokens", "thinking.budget_tokens"),
    ];
    for ((dialect, request), pointer, expected) in cases {
        for wrong in [json!(true), Value::Null] {
            let mut request = request.clone();
            *request.pointer_mut(pointer).unwrap() = wrong;
            assert_eq!(param(&parse(dialect, request).err().unwrap()), expected);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, ..seeded() })]

    #[test]
    fn what_is_accepted_is_safe_for_the_engine(
        model: Index, picks in prop::collection::vec((any::<Index>(), values(WORDS)), 1..4),
    ) {
        for dialect in DIALECTS {
            let names = documented(dialect);
            let parameters = picks.iter().map(|(name, value)| (name.get(&names).0.clone(), value.clone())).collect();
            match parse_with(model.get(&*DEFAULTS), dialect, parameters) {
                Ok(GenerationRequest { inputs, choices, max_tokens, params, encoder_decoder, .. }) => {
                    prop_assert!(!inputs.is_empty() && (1..=limits::CHOICES).contains(&choices));
                    prop_assert!(params.sampling.temperature >= 0.0 && params.sampling.top_k <= limits::TOP_K);
                    prop_assert!(params.penalties.repetition > 0.0);
                    prop_assert!(params.alternatives.max(params.prompt_alternatives) <= limits::TOP_LOGPROBS);
                    let start = encoder_decoder.map(|own| own.decoder_start);
                    let forced = [start, params.forced_first_token, params.forced_last_token];
                    let tokens = params.penalties.bias.iter().map(|(token, _)| token).chain(&params.end_tokens);
                    let mut tokens = tokens.chain(forced.iter().flatten()).chain(params.bad_words.iter().flatten());
                    prop_assert!(tokens.all(|token| (*token as usize) < VOCABULARY));
                    if let Some(beams) = params.beams {
                        prop_assert!(beams.width >= choices.max(2) && !matches!(max_tokens, MaxTokens::Explicit(0)));
                    }
                }
                Err(error) => prop_assert!(!param(&error).is_empty()),
            }
        }
    }

    #[test]
    fn a_damaged_conversation_is_accepted_or_refused_by_name(
        which: Index, path in prop::collection::vec(any::<Index>(), 0..6), value in values(WORDS),
    ) {
        for (dialect, mut request) in conversations() {
            let names = Vec::from_iter(request.as_object().unwrap().keys().cloned());
            let name = which.get(&names);
            prop_assert!(parse(dialect, request.clone()).is_ok());
            graft(&mut request[name], &path, value.clone());
            if let Err(error) = parse(dialect, request) {
                prop_assert!(param(&error).starts_with(name) || param(&error) == "tool_choice", "{error}");
            }
        }
    }

    #[test]
    fn a_body_with_damaged_bytes_is_read_only_if_it_is_still_an_object(
        damage in prop::collection::vec((any::<Index>(), any::<u8>()), 0..3), length: Index,
    ) {
        let mut bytes = br#"{"prompt": ["a\u00e9", [1, 2]], "stop": {"x": -1e3}}      "#.to_vec();
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        bytes.truncate(40 + length.index(20));
        let is_object = serde_json::from_slice(&bytes).is_ok_and(|value: Value| value.is_object());
        prop_assert_eq!(body(&bytes).is_ok(), is_object);
    }
}
