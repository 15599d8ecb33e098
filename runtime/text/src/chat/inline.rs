//! Writes tools, calls and results into the messages' content, for templates that do not show them.

use anyhow::Result;
use serde_json::{Value, json};

use super::message::{self, Message, append, calls, role, text};
use super::spelling;
use crate::parser::ToolFormat;
use crate::template::dumps;

// All that a model is told about inlined tools is in these two functions, and in `spelling`.

/// `functions` has a line of JSON for each tool.
fn instructions(functions: &str, example: &str) -> String {
    format!(
        "You can call these functions:\n{functions}To call one, write {example} and stop. I will send you the result. \
         Then answer in your own words. Never make up a result: call a function for each new question."
    )
}

fn result(content: &str) -> String {
    format!("<tool_response>{content}</tool_response>")
}

/// Puts the tools, and an `example` of a call, at the start of `message`.
pub fn describe_tools(message: &mut Message, tools: &[Value], example: &str) -> Result<()> {
    let functions = tools.iter().map(|tool| Ok(dumps(&tool["function"])? + "\n")).collect::<Result<String>>()?;
    let content = format!("{}\n\n{}", instructions(&functions, example), text(message, "content"));
    message.insert("content".into(), json!(content));
    Ok(())
}

/// Calls become the assistant's text, and results the user's. Many templates demand that these two alternate, so such
/// a message is joined with its neighbours of the same role.
pub fn inline_calls(messages: Vec<Message>, format: ToolFormat) -> Result<Vec<Message>> {
    let (mut inlined, mut is_joinable) = (Vec::<Message>::with_capacity(messages.len()), false);
    for mut message in messages {
        let is_inlined = role(&message) == "tool" || !calls(&message).is_empty();
        if role(&message) == "tool" {
            message = message::new("user", result(text(&message, "content")));
        }
        if let Some(Value::Array(calls)) = message.shift_remove("tool_calls")
            && !calls.is_empty()
        {
            append_line(&mut message, &spelling::calls(format, &calls)?);
        }
        match inlined.last_mut().filter(|last| (is_inlined || is_joinable) && role(last) == role(&message)) {
            Some(last) => {
                append_line(last, text(&message, "content"));
                is_joinable = true;
            }
            None => {
                inlined.push(message);
                is_joinable = is_inlined;
            }
        }
    }
    Ok(inlined)
}

/// White space that the model wrote before a call is kept as it is.
fn append_line(message: &mut Message, line: &str) {
    if text(message, "content").ends_with(|letter: char| !letter.is_whitespace()) {
        append(message, "\n");
    }
    append(message, line);
}
