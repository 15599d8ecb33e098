//! A response's tools, as the plain functions that a model knows. One in a namespace is called `NAMESPACE__NAME`, and a
//! custom tool, which takes free text, has that as its one argument.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::chat::Tool;
use crate::error::ApiError;
use crate::limits;

const SEPARATOR: &str = "__";

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
pub enum ResponsesTool {
    Function {
        name: String,
        description: Option<String>,
        /// A JSON schema.
        parameters: Option<Map<String, Value>>,
    },
    Custom {
        name: String,
        description: Option<String>,
        format: Option<CustomFormat>,
    },
    Namespace {
        name: String,
        tools: Vec<ResponsesTool>,
    },
    /// Refused, unless `external_web_access` is false. It then searches only a cache of pages, and this server has none.
    WebSearch {
        external_web_access: Option<bool>,
    },
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(tag = "type")]
pub enum CustomFormat {
    Text {},
    /// The model is shown it. Nothing enforces it.
    Grammar {
        definition: String,
    },
}

#[derive(Deserialize)]
struct CustomArguments {
    input: String,
}

/// How the client knows a function.
#[derive(Clone, Default)]
pub struct ClientTool {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

/// By the name that the model knows.
#[derive(Default)]
pub struct ClientTools(HashMap<String, ClientTool>);

impl ClientTools {
    pub fn get(&self, name: &str) -> ClientTool {
        self.0.get(name).cloned().unwrap_or_else(|| ClientTool { name: name.into(), ..ClientTool::default() })
    }

    pub fn memory(&self) -> usize {
        self.0.keys().map(|name| 2 * (size_of::<(String, ClientTool)>() + name.len())).sum()
    }
}

#[derive(Default)]
pub struct Functions {
    pub for_model: Vec<Tool>,
    pub for_client: ClientTools,
}

impl Functions {
    /// `path` is where `tools` is in the request.
    pub fn add(&mut self, path: &str, tools: Vec<ResponsesTool>, namespace: Option<&str>) -> Result<(), ApiError> {
        for (at, tool) in tools.into_iter().enumerate() {
            let path = format!("{path}[{at}]");
            let (name, description, parameters, is_custom) = match tool {
                ResponsesTool::Function { name, description, parameters } => (name, description, parameters, false),
                ResponsesTool::Custom { name, description, format } => (name, description, custom_schema(format), true),
                ResponsesTool::Namespace { name, tools } if namespace.is_none() => {
                    self.add(&format!("{path}.tools"), tools, Some(&name))?;
                    continue;
                }
                ResponsesTool::WebSearch { external_web_access: Some(false) } => continue,
                ResponsesTool::Namespace { .. } | ResponsesTool::WebSearch { .. } => {
                    let problem = "must be `function` or `custom`: this server runs no tools, such as `web_search`";
                    return Err(ApiError::invalid(&format!("{path}.type"), problem));
                }
            };
            if self.for_model.len() == limits::TOOLS {
                return Err(ApiError::invalid("tools", format!("may have up to {} functions", limits::TOOLS)));
            }
            let qualified = qualified_name(namespace, &name);
            self.for_model.push(Tool::new(&format!("{path}.name"), qualified.clone(), description, parameters)?);
            self.for_client.0.insert(qualified, ClientTool { namespace: namespace.map(Into::into), name, is_custom });
        }
        Ok(())
    }
}

pub fn qualified_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| [namespace, SEPARATOR, name].concat())
}

pub fn custom_arguments(input: String) -> Value {
    json!({"input": input})
}

/// Arguments of another form are passed on whole, so that the tool can say what is wrong with them.
pub fn custom_input(arguments: String) -> String {
    serde_json::from_str(&arguments).map_or(arguments, |CustomArguments { input }| input)
}

fn custom_schema(format: Option<CustomFormat>) -> Option<Map<String, Value>> {
    let description = match format {
        Some(CustomFormat::Grammar { definition }) => format!("Text by this grammar:\n{definition}"),
        _ => "Free text".into(),
    };
    let input = json!({"type": "string", "description": description});
    json!({"type": "object", "properties": {"input": input}, "required": ["input"]}).as_object().cloned()
}
