//! Property tests of the request parsers: arbitrary values for every parameter in the OpenAPI document.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};
use shardwright_engine::MemoryBudget;
use shardwright_tests::fuzz::{graft, seeded, values};
use shardwright_text::ToolFormat;

use crate::error::ApiError;
use crate::fields::{Fields, JsonParser};
use crate::openai::Api;
use crate::request::{GenerationRequest, MaxTokens, ModelInfo};
use crate::{limits, openai, probes, tgi};

const VOCABULARY: usize = 2000;
/// Keys and strings that the parsers recognise inside a parameter.
const WORDS: &str = "role content type text function name arguments parameters tool_calls json_schema schema value \
                     json json_object regex choice user assistant auto required never include_usage 7";

static SCHEMAS: LazyLock<Value> = LazyLock::new(|| probes::openapi_document().unwrap()["components"]["schemas"].take());

/// Each API with its schemas in the OpenAPI document. `None` stands for TGI.
const DIALECTS: [(Option<Api>, &[&str]); 3] = [
    (Some(Api::Text), &["Common", "CompletionRequest"]),
    (Some(Api::Chat), &["Common", "Conversation", "ChatRequest"]),
    (None, &["GenerateParameters"]),
];

fn documented(schemas: &[&str]) -> Vec<(&'static str, &'static Value)> {
    let all = schemas.iter().flat_map(|schema| SCHEMAS[schema]["properties"].as_object().unwrap());
    // The handler reads `model`, so the parser never sees it.
    all.map(|(name, schema)| (name.as_str(), schema)).filter(|(name, _)| *name != "model").collect()
}

fn fields(body: &[u8]) -> Result<Fields, ApiError> {
    Fields::parse(body, &JsonParser::new(&MemoryBudget::new(1 << 30).reservation())?)
}

fn parse(api: Option<Api>, parameters: &[(&str, Value)]) -> Result<GenerationRequest, ApiError> {
    let mut body = match api {
        Some(Api::Text) => json!({"prompt": "a"}),
        Some(Api::Chat) => json!({"messages": [{"role": "user", "content": "a"}]}),
        None => json!({}),
    };
    parameters.iter().for_each(|(name, value)| body[name] = value.clone());
    let body = if api.is_some() { body } else { json!({"inputs": "a", "parameters": body}) };
    let model =
        ModelInfo { vocabulary: VOCABULARY, end_tokens: &BTreeSet::from([2]), tool_format: Some(ToolFormat::Hermes) };
    let fields = fields(body.to_string().as_bytes())?;
    match api {
        Some(api) => openai::parse(api, fields, &model).map(|(request, _)| request),
        None => tgi::parse(fields, None, &model).map(|(request, _)| request),
    }
}

fn refusal(api: Option<Api>, name: &str, value: Value) -> String {
    parse(api, &[(name, value)]).err().map(|error| error.body()["error"]["message"].to_string()).unwrap_or_default()
}

#[test]
fn every_documented_parameter_is_known_and_has_its_documented_range() {
    for (api, schemas) in DIALECTS {
        assert!(refusal(api, "unheard_of", json!(1)).contains("unheard_of`: is not supported"));
        for (name, schema) in documented(schemas) {
            let of_nonsense = refusal(api, name, json!([[0.5]]));
            assert!(of_nonsense.contains(name) && !of_nonsense.contains("is not supported"), "{name}: {of_nonsense}");
            if let Some(most) = schema["maximum"].as_i64() {
                assert!(!refusal(api, name, json!(most)).contains("must be"), "{name}");
                assert!(refusal(api, name, json!(most + 1)).contains("must be"), "{name}");
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, ..seeded() })]

    #[test]
    fn what_is_accepted_is_safe_for_the_engine(picks in prop::collection::vec((any::<Index>(), values(WORDS)), 1..4)) {
        for (api, schemas) in DIALECTS {
            let names = documented(schemas);
            let parameters: Vec<_> = picks.iter().map(|(name, value)| (name.get(&names).0, value.clone())).collect();
            match parse(api, &parameters) {
                Ok(GenerationRequest { inputs, choices, max_tokens, params, grammar, .. }) => {
                    prop_assert!(!inputs.is_empty() && (1..=limits::CHOICES).contains(&choices));
                    prop_assert!(params.sampling.temperature >= 0.0 && params.sampling.top_k <= limits::TOP_K);
                    prop_assert!(params.penalties.repetition > 0.0 && params.alternatives <= limits::TOP_LOGPROBS);
                    let mut tokens = params.penalties.bias.iter().map(|(token, _)| token).chain(&params.end_tokens);
                    prop_assert!(tokens.all(|token| (*token as usize) < VOCABULARY));
                    if let Some(beams) = params.beams {
                        prop_assert!(beams.width >= choices.max(2) && grammar.is_none());
                        prop_assert!(!matches!(max_tokens, MaxTokens::Explicit(0)));
                    }
                }
                Err(error) => prop_assert!(error.body()["error"]["param"].is_string()),
            }
        }
    }

    #[test]
    fn a_damaged_conversation_is_accepted_or_refused_by_name(
        which in 0..4usize, path in prop::collection::vec(any::<Index>(), 0..6), value in values(WORDS),
    ) {
        let call = json!({"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}});
        let part = json!({"type": "text", "text": "a"});
        let mut parameters = [
            ("messages", json!([{"role": "assistant", "content": [part], "tool_calls": [call]}])),
            ("tools", json!([{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}])),
            ("tool_choice", json!({"type": "function", "function": {"name": "f"}})),
            ("response_format", json!({"type": "json_schema", "json_schema": {"schema": {"type": "object"}}})),
        ];
        prop_assert!(parse(Some(Api::Chat), &parameters).is_ok());
        graft(&mut parameters[which].1, &path, value);
        if let Err(error) = parse(Some(Api::Chat), &parameters) {
            let param = error.body()["error"]["param"].as_str().unwrap().to_owned();
            prop_assert!(param.starts_with(parameters[which].0) || param == "tool_choice", "{param}");
        }
    }

    #[test]
    fn a_body_with_damaged_bytes_is_read_only_if_it_is_still_an_object(
        damage in prop::collection::vec((any::<Index>(), any::<u8>()), 0..3), length: Index,
    ) {
        let mut body = br#"{"prompt": ["a\u00e9", [1, 2]], "stop": {"x": -1e3}}      "#.to_vec();
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut body) = byte);
        body.truncate(40 + length.index(20));
        let is_object = serde_json::from_slice(&body).is_ok_and(|value: Value| value.is_object());
        prop_assert_eq!(fields(&body).is_ok(), is_object);
    }
}
