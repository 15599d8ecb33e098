//! A scripted model that acts as an agent's does: it thinks and calls a tool, and given the result it answers.

use crate::checkpoint::TinyModel;

pub const THOUGHT: &str = "I need the forecast.";
pub const ANSWER: &str = "It will snow.";
/// Its answer if the first message mentions JSON.
pub const REPORT: &str = r#"{"sky": "snow"}"#;

/// It writes earlier turns exactly as the model did. The last character of the prompt picks what the model says.
const TEMPLATE: &str = r#"{% for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}
{% for message in messages %}
{% if message.role != 'assistant' %}
{{ message.role }} says {{ message.content }}
{% elif message.tool_calls %}
assistant:{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}
{% else %}
assistant;{{ message.content }}{{ eos_token }}
{% endif %}
{% endfor %}
{% set answer = '!' if 'JSON' in messages[0].content else ';' %}
{% if add_generation_prompt %}assistant{{ ':' if tools and messages[-1].role != 'tool' else answer }}{% endif %}"#;

pub fn model() -> TinyModel {
    let call = [r#"{"name": "forecast", "arguments": {"city""#, r#": "Oslo", "#, r#""days": 2}}"#];
    let first =
        ["<think>", "I need", " the forecast.", "</think>", "<tool_call>", call[0], call[1], call[2], "</tool_call>"];
    let mut model = TinyModel::reciting(&first, &[]).also_reciting(b';', &["It will", " snow."], &[]).also_reciting(
        b'!',
        &[REPORT],
        &[],
    );
    model.settings["chat_template"] = TEMPLATE.into();
    model
}
