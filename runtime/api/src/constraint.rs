//! The parameters that ask for structured output: OpenAI's, vLLM's and TGI's.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use shardwright_text::{Constraint, Framing, GrammarSource, Vocabulary};

use crate::body::{Ignored, JsonParser, StringOr};
use crate::error::ApiError;
use crate::limits;

/// A JSON schema, perhaps written as a string.
type Schema = StringOr<Map<String, Value>>;

/// At most one of these may be given.
#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct StructuredOutputFields {
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    guided_json: Option<Schema>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    /// There is one back end.
    #[serde(rename = "guided_decoding_backend")]
    _backend: Ignored,
}

/// vLLM's constraints, of which one may be given.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StructuredOutputs {
    json: Option<Schema>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    /// In GBNF or Lark.
    grammar: Option<String>,
    /// Must be false.
    disable_any_whitespace: Option<bool>,
    /// Must be false.
    disable_additional_properties: Option<bool>,
}

/// OpenAI puts its schema in `json_schema`, and TGI in `value`.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[schemars(tag = "type")]
pub enum ResponseFormat {
    Text {},
    JsonObject { schema: Option<Schema>, value: Option<Schema> },
    JsonSchema { json_schema: Option<NamedSchema>, value: Option<Schema> },
    Json { value: Schema },
    Regex { value: String },
}

#[derive(Deserialize, JsonSchema)]
pub struct NamedSchema {
    schema: Schema,
}

/// A constraint on the output, with the name of its parameter for error messages.
pub struct OutputConstraint<'a> {
    pub param: &'static str,
    pub constraint: Constraint<'a>,
}

/// An [`OutputConstraint`] as a grammar.
pub struct StructuredOutput {
    pub param: &'static str,
    pub source: GrammarSource,
}

type Asked = Result<Option<OutputConstraint<'static>>, ApiError>;

impl StructuredOutputFields {
    pub fn constraint(self, parser: &JsonParser) -> Asked {
        let none = StructuredOutputs::default;
        let older = [
            ("guided_json", StructuredOutputs { json: self.guided_json, ..none() }),
            ("guided_regex", StructuredOutputs { regex: self.guided_regex, ..none() }),
            ("guided_choice", StructuredOutputs { choice: self.guided_choice, ..none() }),
            ("guided_grammar", StructuredOutputs { grammar: self.guided_grammar, ..none() }),
        ];
        let of_vllm = older.into_iter().chain(self.structured_outputs.map(|own| ("structured_outputs", own)));
        let format = self.response_format.map(|format| format.constraint("response_format", parser));
        at_most_one(format.into_iter().chain(of_vllm.map(|(param, own)| own.constraint(param, parser))))
    }
}

impl StructuredOutputs {
    pub fn constraint(self, param: &'static str, parser: &JsonParser) -> Asked {
        let options = [
            ("any_whitespace", self.disable_any_whitespace),
            ("additional_properties", self.disable_additional_properties),
        ];
        if let Some((name, _)) = options.iter().find(|(_, is_set)| *is_set == Some(true)) {
            return Err(ApiError::invalid(&format!("{param}.disable_{name}"), "is not supported"));
        }
        let all = [
            self.json.map(|schema| parse_schema(param, schema, parser).map(Constraint::Schema)).transpose()?,
            self.json_object.filter(|is_asked| *is_asked).map(|_| Constraint::Schema(any_object())),
            self.regex.map(Constraint::Regex),
            self.choice.map(Constraint::Choice),
            self.grammar.map(Constraint::Grammar),
        ];
        at_most_one(all.into_iter().flatten().map(|constraint| OutputConstraint::new(param, constraint).map(Some)))
    }
}

impl ResponseFormat {
    pub fn constraint(self, param: &'static str, parser: &JsonParser) -> Asked {
        let parse = |schema| parse_schema(param, schema, parser);
        let constraint = match self {
            Self::Text {} => return Ok(None),
            Self::Regex { value } => Constraint::Regex(value),
            Self::Json { value } => Constraint::Schema(parse(value)?),
            Self::JsonObject { schema, value } => Constraint::Schema(schema.or(value).map_or(Ok(any_object()), parse)?),
            Self::JsonSchema { json_schema: Some(named), .. } => Constraint::Schema(parse(named.schema)?),
            Self::JsonSchema { value: Some(value), .. } => {
                let mut value = parse(value)?;
                Constraint::Schema(if value["schema"].is_object() { value["schema"].take() } else { value })
            }
            Self::JsonSchema { .. } => return Err(ApiError::invalid(&format!("{param}.json_schema"), "is required")),
        };
        OutputConstraint::new(param, constraint).map(Some)
    }
}

impl<'a> OutputConstraint<'a> {
    pub fn new(param: &'static str, constraint: Constraint<'a>) -> Result<Self, ApiError> {
        let bytes = match &constraint {
            Constraint::Choice(choices) if choices.is_empty() => {
                return Err(ApiError::invalid(param, "needs a list of strings"));
            }
            Constraint::Choice(choices) => json!(choices).to_string().len(),
            Constraint::Schema(schema) => schema.to_string().len(),
            Constraint::Regex(text) | Constraint::Grammar(text) => text.len(),
            Constraint::Calls { functions, .. } => schema_bytes(functions),
        };
        check_size(param, bytes).map(|()| Self { param, constraint })
    }

    pub fn grammar(self, framing: &Framing, vocabulary: &Vocabulary) -> Result<StructuredOutput, ApiError> {
        check_size("tools", framing.or_calls.as_ref().map_or(0, |calls| schema_bytes(&calls.functions)))?;
        let source = GrammarSource::new(self.constraint, framing, vocabulary);
        Ok(StructuredOutput {
            param: self.param,
            source: source.map_err(|error| ApiError::invalid(self.param, error))?,
        })
    }
}

pub fn any_object() -> Value {
    json!({"type": "object"})
}

pub fn at_most_one(all: impl IntoIterator<Item = Asked>) -> Asked {
    let mut all = all.into_iter().filter_map(Result::transpose);
    match (all.next().transpose()?, all.next().transpose()?) {
        (Some(first), Some(second)) if first.param == second.param => {
            Err(ApiError::invalid(first.param, "may have only one constraint"))
        }
        (Some(first), Some(second)) => {
            Err(ApiError::invalid(second.param, format!("cannot be used with `{}`", first.param)))
        }
        (first, _) => Ok(first),
    }
}

fn parse_schema(param: &str, schema: Schema, parser: &JsonParser) -> Result<Value, ApiError> {
    match schema {
        StringOr::Other(fields) => Ok(fields.into()),
        StringOr::String(text) => {
            check_size(param, text.len())?;
            let schema = parser.embedded(&text)?.filter(Value::is_object);
            schema.ok_or_else(|| ApiError::invalid(param, "needs a JSON schema, as an object"))
        }
    }
}

fn schema_bytes(functions: &[shardwright_text::Function]) -> usize {
    functions.iter().filter_map(|function| function.parameters).map(|schema| schema.to_string().len()).sum()
}

fn check_size(param: &str, bytes: usize) -> Result<(), ApiError> {
    let problem = || format!("has {bytes} bytes, and a grammar may have {}", limits::GRAMMAR_BYTES);
    if bytes > limits::GRAMMAR_BYTES { Err(ApiError::invalid(param, problem())) } else { Ok(()) }
}
