//! `tools` and `tool_choice`: a forced call becomes a grammar, and an optional one a parser.

use serde_json::{Value, json};

use crate::ApiError;
use crate::constraint::{Asked, check_size};
use crate::fields::Fields;
use crate::order::Model;
use shardwright_text::{CallParser, Constraint, Function, ToolFormat};

/// Returns the parser for the output, if that may have calls. Tools that may not be called are not shown.
pub fn choose(
    fields: &mut Fields,
    tools: &mut Vec<Value>,
    grammar: &mut Option<Asked>,
    parallel: bool,
    model: &Model,
) -> Result<Option<CallParser>, ApiError> {
    let mut functions: Vec<Function> = tools.iter().enumerate().map(function).collect::<Result<_, _>>()?;
    let names = functions.iter().map(|function| function.name.clone()).collect();
    let choice = fields.take("tool_choice")?.unwrap_or(json!("auto"));
    let refuse = |problem: &str| Err(ApiError::invalid("tool_choice", problem));
    let parallel = match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("none"), _) => {
            tools.clear();
            return Ok(None);
        }
        // A reply that must have a given format has no room for a call.
        (Some("auto"), _) if functions.is_empty() || grammar.is_some() => return Ok(None),
        (Some("auto"), _) => {
            let unknown = "this model's own format for calls is unknown; force a call, or set --tool-call-parser";
            return model.tool_format.map_or(refuse(unknown), |format| Ok(Some(CallParser::new(format, names))));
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
    check_size("tools", functions.iter().map(|function| function.parameters.to_string().len()).sum())?;
    *grammar = Some(Asked { param: "tools", constraint: Constraint::Calls { functions, parallel } });
    Ok(Some(CallParser::new(ToolFormat::Llama3Json, names)))
}

fn function((index, tool): (usize, &Value)) -> Result<Function, ApiError> {
    let refuse = |field: &str, problem| ApiError::invalid(&format!("tools[{index}].{field}"), problem);
    if tool["type"] != "function" {
        return Err(refuse("type", "must be `function`"));
    }
    let name = tool["function"]["name"].as_str().filter(|name| (1..=256).contains(&name.len()));
    let name = name.ok_or_else(|| refuse("function.name", "must be a string of 1 to 256 bytes"))?.to_owned();
    match &tool["function"]["parameters"] {
        Value::Null => Ok(Function { name, parameters: json!({"additionalProperties": false}) }),
        schema @ Value::Object(_) => Ok(Function { name, parameters: schema.clone() }),
        _ => Err(refuse("function.parameters", "must be a JSON schema, as an object")),
    }
}
