//! The request parsers, given any value under any name that the OpenAPI document has.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::{Value, json};

use super::fields::Fields;
use super::openai::Api;
use super::order::{Length, Model, Order};
use super::{ApiError, limits, openai, probes, tgi};
use shardwright_tests::fuzz::{graft, seeded, values};
use shardwright_text::ToolFormat;

const VOCABULARY: usize = 2000;
/// The keys and the strings that mean something within a parameter.
const WORDS: &str = "role content type text function name arguments parameters tool_calls json_schema schema value \
                     json json_object regex choice user assistant auto required never include_usage 7";

static SCHEMAS: LazyLock<Value> = LazyLock::new(|| probes::openapi_document().unwrap()["components"]["schemas"].take());

/// None is TGI.
const DIALECTS: [(Option<Api>, &[&str]); 3] = [
    (Some(Api::Text), &["Common", "CompletionRequest"]),
    (Some(Api::Chat), &["Common", "Conversation", "ChatRequest"]),
    (None, &["GenerateParameters"]),
];

fn documented(schemas: &[&str]) -> Vec<(&'static str, &'static Value)> {
    let all = schemas.iter().flat_map(|schema| SCHEMAS[schema]["properties"].as_object().unwrap());
    // The handler takes `model` itself.
    all.map(|(name, schema)| (name.as_str(), schema)).filter(|(name, _)| *name != "model").collect()
}

fn parse(api: Option<Api>, parameters: &[(&str, Value)]) -> Result<Order, ApiError> {
    let mut body = match api {
        Some(Api::Text) => json!({"prompt": "a"}),
        Some(Api::Chat) => json!({"messages": [{"role": "user", "content": "a"}]}),
        None => json!({}),
    };
    parameters.iter().for_each(|(name, value)| body[name] = value.clone());
    let body = if api.is_some() { body } else { json!({"inputs": "a", "parameters": body}) };
    let model =
        Model { vocabulary: VOCABULARY, end_tokens: &BTreeSet::from([2]), tool_format: Some(ToolFormat::Hermes) };
    let fields = Fields::parse(body.to_string().as_bytes())?;
    match api {
        Some(api) => openai::parse(api, fields, &model).map(|(order, _)| order),
        None => tgi::parse(fields, None, &model).map(|(order, _)| order),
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
                Ok(Order { inputs, choices, length, settings, grammar, .. }) => {
                    prop_assert!(!inputs.is_empty() && (1..=limits::CHOICES).contains(&choices));
                    prop_assert!(settings.sampling.temperature >= 0.0 && settings.sampling.top_k <= limits::TOP_K);
                    prop_assert!(settings.penalties.repetition > 0.0 && settings.alternatives <= limits::ALTERNATIVES);
                    let mut tokens = settings.penalties.bias.iter().map(|(token, _)| token).chain(&settings.end_tokens);
                    prop_assert!(tokens.all(|token| (*token as usize) < VOCABULARY));
                    if let Some(beams) = settings.beams {
                        prop_assert!(beams.width >= choices.max(2) && grammar.is_none());
                        prop_assert!(!matches!(length, Length::Asked(0)));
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
        prop_assert_eq!(Fields::parse(&body).is_ok(), is_object);
    }
}
