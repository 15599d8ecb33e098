//! The few fields of a request's body that decide where it goes. Its pod validates the rest.

use serde::Deserialize;
use serde::de::IgnoredAny;
use shardwright_protocol::PLACEHOLDER_NAMES;

use crate::error::Refusal;
use crate::prefix::{Digest, Prefix, SystemDigest};

/// The fields of all our APIs. The parameters are what their texts are read as.
#[derive(Deserialize)]
struct Fields<System, Prompt> {
    model: Option<String>,
    parameters: Option<TgiParameters>,
    system: Option<System>,
    instructions: Option<System>,
    messages: Option<Prompt>,
    input: Option<Prompt>,
    prompt: Option<Prompt>,
    inputs: Option<Prompt>,
}

#[derive(Deserialize)]
struct TgiParameters {
    adapter_id: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct Destination {
    pub model: String,
    /// Only the URL's query names the model, and a pod does not get that.
    pub is_named_by_url: bool,
    pub prefix: Option<Prefix>,
}

/// From a body's opening brace on.
pub fn object(body: &[u8]) -> Result<&[u8], Refusal> {
    let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii_start();
    Some(json).filter(|json| json.starts_with(b"{")).ok_or_else(|| Refusal::bad_request("the body is no JSON object"))
}

/// `in_url` is the query's `model`, for clients of TGI, whose bodies name none. A prefix counts only with `is_cached`.
pub fn destination(body: &[u8], in_url: Option<String>, is_cached: bool) -> Result<Destination, Refusal> {
    let json = object(body)?;
    if is_cached && let Ok(fields) = serde_json::from_slice::<Fields<SystemDigest, Digest>>(json) {
        return fields.destination(in_url, |model, system, prompt| Some(Prefix::of(model, system, prompt)));
    }
    // A prompt that cannot be hashed is left to its pod, which may take it, or can say better what is wrong.
    let fields: Fields<IgnoredAny, IgnoredAny> = serde_json::from_slice(json)
        .map_err(|error| Refusal::bad_request(format!("the body is not a valid JSON object: {error}")))?;
    fields.destination(in_url, |_, _, _| None)
}

impl<System, Prompt> Fields<System, Prompt> {
    fn destination(
        self,
        in_url: Option<String>,
        prefix_of: fn(&str, Option<System>, Prompt) -> Option<Prefix>,
    ) -> Result<Destination, Refusal> {
        let adapter_id = self.parameters.and_then(|parameters| parameters.adapter_id);
        let has_other_name = in_url.is_some() || adapter_id.is_some();
        let named = self.model.filter(|name| !has_other_name || !PLACEHOLDER_NAMES.contains(&name.as_str()));
        let is_named_by_url = named.is_none() && in_url.is_some();
        let model = named.or(in_url).or(adapter_id).ok_or_else(|| {
            Refusal::bad_request("give `model` in the body, or as ?model=; GET /v1/models lists the names")
        })?;
        let prompt = self.messages.or(self.input).or(self.prompt).or(self.inputs);
        let prefix = prompt.and_then(|prompt| prefix_of(&model, self.system.or(self.instructions), prompt));
        Ok(Destination { model, is_named_by_url, prefix })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn model(body: &str, in_url: Option<&str>) -> Result<(String, bool), String> {
        let found = destination(body.as_bytes(), in_url.map(str::to_owned), true);
        found.map(|found| (found.model, found.is_named_by_url)).map_err(|refusal| refusal.message)
    }

    #[test]
    fn the_body_names_the_model_before_the_url_does() {
        let named = |name: &str, by_url| Ok((name.to_owned(), by_url));
        assert_eq!(
            model("\u{feff}\r\n {\"x\": {\"model\": 1}, \"mo\\u0064el\": \"a/b\"}", Some("c")),
            named("a/b", false)
        );
        assert_eq!(model(r#"{"inputs": "", "parameters": {"adapter_id": "sql"}}"#, None), named("sql", false));
        assert_eq!(model(r#"{"inputs": "", "parameters": {"adapter_id": "sql"}}"#, Some("c")), named("c", true));
        assert_eq!(model(r#"{"model": "tgi"}"#, Some("c")), named("c", true));
        assert_eq!(model(r#"{"model": "tgi", "parameters": {"adapter_id": "sql"}}"#, None), named("sql", false));
    }

    #[test]
    fn what_is_wrong_is_named() {
        for (body, cause) in [
            ("", "no JSON object"),
            (r#"["a"]"#, "no JSON object"),
            ("{}", "give `model`"),
            (r#"{"model": 1}"#, "expected a string"),
            (r#"{"model": "a", "model": "b"}"#, "duplicate field `model`"),
            (r#"{"model": "a"} x"#, "trailing characters"),
        ] {
            assert!(model(body, None).unwrap_err().contains(cause), "{body}");
        }
    }

    #[test]
    fn the_order_of_the_fields_does_not_change_the_prefix() {
        let [one, other] =
            [r#"{"model": "a", "system": "b", "input": "c"}"#, r#"{"input": "c", "system": "b", "model": "a"}"#]
                .map(|body| destination(body.as_bytes(), None, true).unwrap().prefix.unwrap());
        assert_eq!(one, other);
    }

    #[test]
    fn a_prompt_that_cannot_be_hashed_is_left_to_its_pod() {
        for prompt in ["[".repeat(100_000) + &"]".repeat(100_000), r#""\ud83d""#.to_owned()] {
            let body = format!(r#"{{"model": "a", "messages": {prompt}}}"#);
            assert_eq!(destination(body.as_bytes(), None, true).unwrap().prefix, None);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_valid_prompt_leaves_the_model_readable(
            parts in prop::collection::vec(prop::sample::select(vec![
                "null", "1.5", "-3", "true", r#""é""#, "[]", "[[1],[2]]", "{}", r#"{"role":7,"content":{"text":[null]}}"#,
                r#"{"role":"user","content":"a"}"#,
            ]), 0..8),
            field in prop::sample::select(vec!["messages", "input", "prompt", "inputs", "system"]),
        ) {
            let body = format!(r#"{{"{field}": [{}], "model": "m"}}"#, parts.join(","));
            prop_assert_eq!(model(&body, None), Ok(("m".to_owned(), false)));
        }
    }
}
