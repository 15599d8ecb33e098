//! Renders a conversation into a prompt with the model's chat template.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use shardwright_engine::Reservation;

use crate::ToolFormat;
use crate::template::ChatTemplate;

#[derive(Debug)]
pub struct Conversation {
    /// Each has a `role` and a string `content`. The `arguments` of tool calls are parsed JSON.
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    /// Extra template variables, from `chat_template_kwargs`.
    pub variables: Map<String, Value>,
}

pub struct Chat {
    template: ChatTemplate,
    /// `None` if the template ignores `tools`. They are then written into the messages, in Hermes's format.
    with_tools: Option<ChatTemplate>,
    knows_developer_role: bool,
    /// `None` if we cannot parse the model's format for tool calls.
    pub tool_format: Option<ToolFormat>,
}

impl Chat {
    pub fn new(
        source: &str,
        tool_source: Option<&str>,
        special_tokens: &[(&'static str, Option<&str>)],
        tool_format: Option<ToolFormat>,
    ) -> Result<Self> {
        let (template, tool_source) = (ChatTemplate::new(source, special_tokens)?, tool_source.unwrap_or(source));
        let with_tools =
            Some(ChatTemplate::new(tool_source, special_tokens)?).filter(|template| template.reads("tools"));
        let own_format =
            if with_tools.is_some() { ToolFormat::of_template(tool_source) } else { Some(ToolFormat::Hermes) };
        let knows_developer_role = source.contains("developer");
        Ok(Self { template, with_tools, knows_developer_role, tool_format: tool_format.or(own_format) })
    }

    pub fn render(&self, conversation: Conversation, memory: &Reservation) -> Result<String> {
        let Conversation { mut messages, tools, add_generation_prompt, continue_final_message, variables } =
            conversation;
        for message in
            messages.iter_mut().filter(|message| message["role"] == "developer" && !self.knows_developer_role)
        {
            message["role"] = "system".into();
        }
        let unfinished = messages.last().filter(|_| continue_final_message).map(|last| content(last).to_owned());
        if self.with_tools.is_none() {
            inline_tools(&mut messages, &tools);
        }
        let template = self.with_tools.as_ref().filter(|_| !tools.is_empty()).unwrap_or(&self.template);

        let mut all = Map::from_iter([("documents".into(), Value::Null), ("tools".into(), Value::Null)]);
        all.extend(variables);
        all.extend([
            ("messages".into(), messages.into()),
            ("add_generation_prompt".into(), add_generation_prompt.into()),
        ]);
        all.extend((!tools.is_empty()).then(|| ("tools".into(), tools.into())));
        let mut prompt = template.render(&all, memory)?;
        if let Some(text) = unfinished {
            // Cut the prompt where the final message ends. The template may have trimmed that message.
            let end = [&text, text.trim()].into_iter().find_map(|text| Some(prompt.rfind(text)? + text.len()));
            prompt.truncate(end.context("the chat template leaves out the final message, so it cannot be continued")?);
        }
        Ok(prompt)
    }
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// For templates without tool support: writes the tools, calls and results into the messages' content.
fn inline_tools(messages: &mut [Value], tools: &[Value]) {
    for message in messages.iter_mut() {
        let calls = message["tool_calls"].as_array().into_iter().flatten().map(|call| {
            let call = json!({"name": call["function"]["name"], "arguments": call["function"]["arguments"]});
            format!("\n<tool_call>{call}</tool_call>")
        });
        let calls: String = calls.collect();
        if message["role"] == "tool" {
            *message =
                json!({"role": "user", "content": format!("<tool_response>{}</tool_response>", content(message))});
        } else if !calls.is_empty() {
            message["content"] = (content(message).to_owned() + &calls).trim_start().into();
        }
    }
    if let Some(first) = messages.first_mut().filter(|_| !tools.is_empty()) {
        let functions: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
        let example = r#"<tool_call>{"name": "its name", "arguments": {…}}</tool_call>"#;
        let instructions = format!("You can call these functions:\n{functions}To call one, write {example}");
        first["content"] = format!("{instructions}\n\n{}", content(first)).into();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value, json};

    use super::{Chat, Conversation, ToolFormat};
    use crate::fuzz::memory;

    const PLAIN: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}.{% endfor %}{{ mood }}";

    fn conversation(messages: Value, tools: Vec<Value>) -> Conversation {
        let (messages, variables) = (serde_json::from_value(messages).unwrap(), Map::new());
        Conversation { messages, tools, add_generation_prompt: true, continue_final_message: false, variables }
    }

    #[test]
    fn a_template_without_tools_still_shows_them_and_their_calls_and_results() {
        let chat = Chat::new(PLAIN, None, &[], None).unwrap();
        let messages = json!([
            {"role": "developer", "content": "Be brief"},
            {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]},
            {"role": "tool", "content": "2"},
        ]);
        let prompt =
            chat.render(conversation(messages, vec![json!({"function": {"name": "add"}})]), &memory()).unwrap();
        assert!(prompt.starts_with("[system]You can call these functions:\n{\"name\":\"add\"}\n"), "{prompt}");
        let turns = r#"Be brief.[assistant]<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>.[user]"#;
        assert!(prompt.ends_with(&format!("{turns}<tool_response>2</tool_response>.")), "{prompt}");
        assert_eq!(chat.tool_format, Some(ToolFormat::Hermes));
    }

    #[test]
    fn a_template_for_tools_is_used_only_with_tools() {
        let chat = Chat::new(PLAIN, Some("{{ tools[0] }}[TOOL_CALLS]"), &[], None).unwrap();
        let render =
            |tools| chat.render(conversation(json!([{"role": "user", "content": "a"}]), tools), &memory()).unwrap();
        assert_eq!([render(vec![]), render(vec![json!("t")])], ["[user]a.", "t[TOOL_CALLS]"]);
        assert_eq!(chat.tool_format, Some(ToolFormat::Mistral));
    }

    #[test]
    fn variables_reach_the_template_and_a_final_message_can_be_left_open() {
        let chat = Chat::new(PLAIN, None, &[], None).unwrap();
        let base = || conversation(json!([{"role": "assistant", "content": "Well "}]), Vec::new());
        let variables = Map::from_iter([("mood".into(), json!("!"))]);
        assert_eq!(chat.render(Conversation { variables, ..base() }, &memory()).unwrap(), "[assistant]Well.!");
        assert_eq!(
            chat.render(Conversation { continue_final_message: true, ..base() }, &memory()).unwrap(),
            "[assistant]Well"
        );
    }
}
