//! Changes to a conversation for templates that cannot take it as the API gives it.

use std::collections::{BTreeSet, HashMap, VecDeque};

use anyhow::Result;
use serde_json::{Value, json};

use super::inline;
use super::message::{self, Message, calls, calls_mut, role, text};
use super::schema::Repair;
use crate::parser::ToolFormat;
use crate::template::dumps;

/// In transformers' order of precedence.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
const ID_LENGTH: usize = 9;
/// What the further names of the thoughts add to a message, however short the thoughts are.
const KEYS_MEMORY: usize = 512;

/// They are applied in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Adaptation {
    DeveloperAsSystem,
    Tools(Repair),
    /// Text that comes with both thoughts and calls joins the thoughts, as gpt-oss has one place for the two.
    ContentAsReasoning,
    /// Thoughts are also given under this name.
    ReasoningAs(&'static str),
    /// Parallel calls become a message each, followed by its result, as for Llama 3.
    OneCallPerMessage,
    /// A result gets the `name` of the function that was called.
    NameResults,
    /// Mistral's templates demand call ids of nine letters and digits.
    ShortIds,
    /// Calls and results get Kimi's ids, `functions.NAME:INDEX`. The index counts through the conversation, or restarts.
    KimiIds {
        restart_in_each_message: bool,
    },
    ArgumentsAsString,
    /// A message with calls has null for its content. Any text goes in a message before it.
    NullContent,
    /// An assistant message with this content goes between a result and a user message.
    ReplyToResults(&'static str),
    InlineCalls,
    /// The tools, and an example of a call, go in the first message. A template may drop a system message.
    DescribeTools {
        example: String,
        in_system: bool,
    },
    /// Thoughts become a part of the content, as for Magistral and Ministral.
    ReasoningAsPart,
    ContentAsParts,
}

/// The bytes that the copies of a message's thoughts can take, here and in the template's values.
pub fn memory_for_reasoning(message: &Message) -> usize {
    let memory = |thoughts: &Value| KEYS_MEMORY + thoughts.as_str().map_or(0, str::len) * 2 * REASONING_FIELDS.len();
    reasoning(message).map_or(0, memory)
}

/// Inlined calls are written in `format`.
pub fn adapt(
    adaptations: &BTreeSet<Adaptation>,
    format: ToolFormat,
    messages: &mut Vec<Message>,
    tools: &mut [Value],
) -> Result<()> {
    // transformers does this for every template.
    for message in messages.iter_mut() {
        if let Some(thoughts) = reasoning(message).cloned() {
            message.entry("thinking").or_insert_with(|| thoughts.clone());
            message.insert("reasoning_content".into(), thoughts);
        }
    }
    for adaptation in adaptations {
        match adaptation {
            Adaptation::Tools(repair) => tools.iter_mut().for_each(|tool| repair.apply(tool)),
            Adaptation::OneCallPerMessage => *messages = one_call_per_message(std::mem::take(messages)),
            Adaptation::NameResults => name_results(messages),
            Adaptation::KimiIds { restart_in_each_message } => kimi_ids(messages, *restart_in_each_message),
            Adaptation::NullContent => *messages = messages.drain(..).flat_map(null_content).flatten().collect(),
            Adaptation::ReplyToResults(reply) => *messages = reply_to_results(std::mem::take(messages), reply),
            Adaptation::InlineCalls => *messages = inline::inline_calls(std::mem::take(messages), format)?,
            Adaptation::DescribeTools { example, in_system } => {
                let first = messages.iter_mut().find(|message| *in_system || role(message) != "system");
                if let Some(first) = first.filter(|_| !tools.is_empty()) {
                    inline::describe_tools(first, tools, example)?;
                }
            }
            _ => messages.iter_mut().try_for_each(|message| adapt_message(adaptation, message))?,
        }
    }
    Ok(())
}

/// The adaptations that change each message by itself.
fn adapt_message(adaptation: &Adaptation, message: &mut Message) -> Result<()> {
    let (content, thoughts) = (text(message, "content"), text(message, "reasoning_content"));
    match adaptation {
        Adaptation::DeveloperAsSystem if role(message) == "developer" => message["role"] = "system".into(),
        Adaptation::ContentAsReasoning if !content.is_empty() && !thoughts.is_empty() && !calls(message).is_empty() => {
            let thoughts = json!(format!("{thoughts}\n\n{content}"));
            message.extend(REASONING_FIELDS.map(|field| (field.into(), thoughts.clone())));
            message["content"] = "".into();
        }
        Adaptation::ReasoningAs(field) if !thoughts.is_empty() => {
            let thoughts = json!(thoughts);
            message.entry(*field).or_insert(thoughts);
        }
        Adaptation::ShortIds => {
            message.get_mut("tool_call_id").into_iter().for_each(shorten);
            calls_mut(message).filter_map(|call| call.get_mut("id")).for_each(shorten);
        }
        Adaptation::ArgumentsAsString => {
            let arguments = calls_mut(message).filter_map(|call| call.get_mut("function")?.get_mut("arguments"));
            for arguments in arguments.filter(|arguments| !arguments.is_string()) {
                *arguments = dumps(arguments)?.into();
            }
        }
        Adaptation::ReasoningAsPart if !thoughts.is_empty() && role(message) == "assistant" => {
            let parts = json!([{"type": "thinking", "thinking": thoughts}, {"type": "text", "text": content}]);
            message.insert("content".into(), parts);
        }
        Adaptation::ContentAsParts if message.get("content").is_some_and(Value::is_string) => {
            message["content"] = json!([{"type": "text", "text": content}]);
        }
        _ => {}
    }
    Ok(())
}

fn reasoning(message: &Message) -> Option<&Value> {
    REASONING_FIELDS.iter().find_map(|field| message.get(*field))
}

/// Keeps the end, as vLLM does, because ids tend to start alike.
fn shorten(id: &mut Value) {
    if let Some(text) = id.as_str().filter(|text| text.chars().count() != ID_LENGTH) {
        let kept = String::from_iter(text.chars().filter(char::is_ascii_alphanumeric));
        *id = format!("{:0>ID_LENGTH$}", &kept[kept.len().saturating_sub(ID_LENGTH)..]).into();
    }
}

fn name_results(messages: &mut [Message]) {
    let mut names = HashMap::new();
    for message in messages {
        for call in calls(message) {
            names.insert(call["id"].as_str().unwrap_or_default().to_owned(), call["function"]["name"].clone());
        }
        // A name is used once, so that many results cannot multiply a long one.
        if role(message) == "tool"
            && let Some(name) = names.remove(text(message, "tool_call_id"))
        {
            message.entry("name").or_insert(name);
        }
    }
}

fn kimi_ids(messages: &mut [Message], restart_in_each_message: bool) {
    let (mut ids, mut index) = (HashMap::<_, VecDeque<_>>::new(), 0);
    for message in messages {
        if restart_in_each_message {
            index = 0;
        }
        for call in calls_mut(message) {
            let name = call.get("function").and_then(|function| function["name"].as_str()).unwrap_or_default();
            let id = json!(format!("functions.{name}:{index}"));
            ids.entry(text(call, "id").to_owned()).or_default().push_back(id.clone());
            call.insert("id".into(), id);
            index += 1;
        }
        // An id is used once, so that many results cannot multiply a long name.
        if role(message) == "tool"
            && let Some(id) = ids.get_mut(text(message, "tool_call_id")).and_then(VecDeque::pop_front)
        {
            message.insert("tool_call_id".into(), id);
        }
    }
}

fn null_content(mut message: Message) -> [Option<Message>; 2] {
    let content = (!calls(&message).is_empty()).then(|| message.insert("content".into(), Value::Null)).flatten();
    [content.filter(|content| content != "").map(|content| message::new("assistant", content)), Some(message)]
}

fn reply_to_results(messages: Vec<Message>, reply: &str) -> Vec<Message> {
    let mut adapted: Vec<Message> = Vec::with_capacity(messages.len());
    for message in messages {
        if role(&message) == "user" && adapted.last().is_some_and(|last| role(last) == "tool") {
            adapted.push(message::new("assistant", reply));
        }
        adapted.push(message);
    }
    adapted
}

fn one_call_per_message(messages: Vec<Message>) -> Vec<Message> {
    let (mut adapted, mut messages) = (Vec::with_capacity(messages.len()), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let Some(Value::Array(calls)) = message.get_mut("tool_calls").filter(|calls| calls.get(1).is_some()) else {
            adapted.push(message);
            continue;
        };
        let calls = std::mem::take(calls);
        let results = Vec::from_iter(std::iter::from_fn(|| messages.next_if(|next| role(next) == "tool")));
        let by_id: HashMap<_, _> =
            results.iter().map(|result| text(result, "tool_call_id").to_owned()).zip(0..).collect();
        // Results may come in any order. Without distinct ids, the order is all there is to go by.
        let has_ids = by_id.len() == results.len() && !by_id.contains_key("");
        let mut results = Vec::from_iter(results.into_iter().map(Some));
        let mut first = Some(message);
        for (index, call) in calls.into_iter().enumerate() {
            let index = if has_ids { call["id"].as_str().and_then(|id| by_id.get(id).copied()) } else { Some(index) };
            let mut message = first.take().unwrap_or_else(|| message::new("assistant", ""));
            message.insert("tool_calls".into(), vec![call].into());
            adapted.push(message);
            adapted.extend(index.and_then(|index| results.get_mut(index)?.take()));
        }
        adapted.extend(results.into_iter().flatten());
    }
    adapted
}
