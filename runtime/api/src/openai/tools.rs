//! Parses `tools` and `tool_choice`. A forced call is enforced by a grammar; an optional one is only parsed.

use serde_json::{Value, json};
use shardwright_text::{Constraint, Function, ToolCallParser, ToolFormat};

use crate::constraint::{StructuredOutput, check_size};
use crate::error::ApiError;
use crate::fields::Fields;
use crate::request::ModelInfo;

/// Returns the tool-call parser, if the output may have calls. Sets `grammar` for a forced call, and clears `tools` for
/// `tool_choice: none` so that the prompt does not list them.
pub fn choose(
    fields: &mut Fields,
    tools: &mut Vec<Value>,
    grammar: &mut Option<StructuredOutput>,
    parallel: bool,
    model: &ModelInfo,
) -> Result<Option<ToolCallParser>, ApiError> {
    let mut functions: Vec<Function> = tools.iter().enumerate().map(function).collect::<Result<_, _>>()?;
    let names = functions.iter().map(|function| function.name.to_owned()).collect();
    let choice = fields.take("tool_choice")?.unwrap_or(json!("auto"));
    let refuse = |problem: &str| Err(ApiError::invalid("tool_choice", problem));
    let parallel = match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("none"), _) => {
            tools.clear();
            return Ok(None);
        }
        // With structured output, the grammar does not allow a tool call.
        (Some("auto"), _) if functions.is_empty() || grammar.is_some() => return Ok(None),
        (Some("auto"), _) => {
            let unknown = "this model's own format for calls is unknown; force a call, or set --tool-call-parser";
            return model.tool_format.map_or(refuse(unknown), |format| Ok(Some(ToolCallParser::new(format, names))));
        }
        (Some("required"), _) => parallel,
        (_, Some(name)) => {
            functions.retain(|function| function.name == name);
            false
        }
        _ => return refuse("must be none, auto, required, or a function by its name"),
    };
    if functions.is_empty() {
        return refuse("asks for a function that is not in `tools`");
    }
    check_size(
        "tools",
        functions.iter().filter_map(|function| function.parameters).map(|schema| schema.to_string().len()).sum(),
    )?;
    *grammar = Some(StructuredOutput::new("tools", Constraint::Calls { functions, parallel })?);
    Ok(Some(ToolCallParser::new(ToolFormat::Llama3Json, names)))
}

fn function((index, tool): (usize, &Value)) -> Result<Function<'_>, ApiError> {
    let refuse = |field: &str, problem| ApiError::invalid(&format!("tools[{index}].{field}"), problem);
    if tool["type"] != "function" {
        return Err(refuse("type", "must be `function`"));
    }
    let name = tool["function"]["name"].as_str().filter(|name| (1..=256).contains(&name.len()));
    let name = name.ok_or_else(|| refuse("function.name", "must be a string of 1 to 256 bytes"))?;
    match &tool["function"]["parameters"] {
        Value::Null => Ok(Function { name, parameters: None }),
        schema @ Value::Object(_) => Ok(Function { name, parameters: Some(schema) }),
        _ => Err(refuse("function.parameters", "must be a JSON schema, as an object")),
    }
}
