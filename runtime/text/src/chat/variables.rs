//! The variables that a template is rendered with.

use anyhow::Result;
use serde_json::{Map, Value};

use super::message::Message;
use crate::template::{ChatTemplate, dumps};

/// FireFunction's template takes the tools as JSON text in `functions`, and the date in `datetime`.
fn takes_functions(template: &ChatTemplate) -> bool {
    template.reads("functions") && !template.reads("tools")
}

pub fn takes_tools(template: &ChatTemplate) -> bool {
    template.reads("tools") || takes_functions(template)
}

/// `extra` is from `chat_template_kwargs`.
pub fn variables(
    template: &ChatTemplate,
    messages: Vec<Message>,
    tools: Vec<Value>,
    add_generation_prompt: bool,
    extra: Map<String, Value>,
) -> Result<Map<String, Value>> {
    let mut all = Map::from_iter([("documents".into(), Value::Null), ("tools".into(), Value::Null)]);
    if takes_functions(template) {
        let functions = dumps(&tools.iter().map(|tool| tool["function"].clone()).collect())?;
        let today = chrono::Local::now().format("%b %d %Y").to_string();
        all.extend([("functions".into(), functions.into()), ("datetime".into(), today.into())]);
    }
    all.extend(extra);
    all.extend([("messages".into(), messages.into()), ("add_generation_prompt".into(), add_generation_prompt.into())]);
    all.extend((!tools.is_empty()).then(|| ("tools".into(), tools.into())));
    Ok(all)
}
