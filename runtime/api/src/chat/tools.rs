//! The functions that a model is offered, and which of them it may or must call.

use serde_json::{Map, Value, json};
use shardwright_text::Function;

use crate::error::ApiError;
use crate::limits;

/// A function in OpenAI's form for chat completions, which is the one that templates read.
pub struct Tool(Value);

pub enum ToolChoice {
    None,
    Auto,
    Required,
    Named(String),
}

pub struct Tools {
    pub all: Vec<Tool>,
    pub choice: ToolChoice,
    /// Whether a reply may have more than one call.
    pub parallel: bool,
}

impl Tool {
    /// `param` is where the name is in the request.
    pub fn new(
        param: &str,
        name: String,
        description: Option<String>,
        parameters: Option<Map<String, Value>>,
    ) -> Result<Self, ApiError> {
        let given = [("name", Some(name.into())), ("description", description.map(Value::from))];
        let given = given.into_iter().chain([("parameters", parameters.map(Value::from))]);
        let mut tool = json!({"type": "function"});
        tool["function"] = given.filter_map(|(field, value)| Some((field, value?))).collect();
        Self(tool).with_valid_name(param)
    }

    /// Templates print a tool whole, so its fields keep their order.
    pub fn verbatim(tool: Value) -> Self {
        Self(tool)
    }

    /// Checks one that was sent whole. It is not read into a type, since that would copy its schema.
    pub fn check(self, path: &str) -> Result<Self, ApiError> {
        let parameters = &self.0["function"]["parameters"];
        if self.0["type"] != "function" {
            return Err(ApiError::invalid(&format!("{path}.type"), "must be `function`"));
        }
        if !parameters.is_null() && !parameters.is_object() {
            return Err(ApiError::invalid(
                &format!("{path}.function.parameters"),
                "must be a JSON schema, as an object",
            ));
        }
        self.with_valid_name(&format!("{path}.function.name"))
    }

    fn with_valid_name(self, param: &str) -> Result<Self, ApiError> {
        let refuse = || ApiError::invalid(param, format!("must be a string of 1 to {} bytes", limits::TOOL_NAME_BYTES));
        (1..=limits::TOOL_NAME_BYTES).contains(&self.name().len()).then_some(self).ok_or_else(refuse)
    }

    fn name(&self) -> &str {
        self.0["function"]["name"].as_str().unwrap_or_default()
    }

    fn function(&self) -> Function<'_> {
        Function {
            name: self.name(),
            parameters: Some(&self.0["function"]["parameters"]).filter(|own| own.is_object()),
        }
    }
}

impl Tools {
    pub(super) fn callable(&self) -> Result<Vec<Function<'_>>, ApiError> {
        let is_callable = |function: &Function| match &self.choice {
            ToolChoice::None => false,
            ToolChoice::Auto | ToolChoice::Required => true,
            ToolChoice::Named(name) => function.name == name,
        };
        let functions = Vec::from_iter(self.all.iter().map(Tool::function).filter(is_callable));
        if functions.is_empty() && matches!(self.choice, ToolChoice::Required | ToolChoice::Named(_)) {
            return Err(ApiError::invalid("tool_choice", "asks for a function that is not in `tools`"));
        }
        Ok(functions)
    }

    /// Those that the prompt lists.
    pub(super) fn into_shown(self) -> Vec<Value> {
        self.all.into_iter().filter(|_| !matches!(self.choice, ToolChoice::None)).map(|tool| tool.0).collect()
    }
}
