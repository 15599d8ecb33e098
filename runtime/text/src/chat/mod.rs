//! Renders a conversation into a prompt with the model's chat template.

mod adapt;
mod files;
mod inline;
mod message;
mod probe;
mod schema;
mod spelling;
#[cfg(test)]
mod tests;
mod variables;

use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};
use shardwright_engine::Reservation;
use shardwright_loader::ModelFiles;

use self::adapt::Adaptation;
use self::files::{Source, Sources};
use self::message::Message;
use self::probe::Findings;
use crate::parser::ToolFormat;
use crate::template::{ChatTemplate, is_space};
use crate::tokenizer::Settings;

/// Marks the end of a message that is to be continued. It is transformers' mark, so templates treat it alike.
const END_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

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
    /// The default template and the one named `tool_use` are the same for most models.
    without_tools: Option<Renderer>,
    with_tools: Renderer,
}

#[derive(Clone)]
struct Renderer {
    source: String,
    template: ChatTemplate,
    findings: Findings,
}

impl Renderer {
    fn new(
        Source { origin, text }: Source,
        special_tokens: &Map<String, Value>,
        parsed: Option<ToolFormat>,
    ) -> Result<Self> {
        let template = ChatTemplate::new(&text, special_tokens).context(origin)?;
        Ok(Self { findings: probe::findings(&template, &text, parsed), template, source: text })
    }
}

impl Chat {
    /// `None` if the model has no chat template. `own_template` is a source that replaces the model's templates.
    /// `parsed` replaces the format of calls that would be told from the template.
    pub async fn load(
        files: &ModelFiles,
        own_template: Option<&str>,
        parsed: Option<ToolFormat>,
    ) -> Result<Option<Self>> {
        Self::with_settings(files, &Settings::load(files).await?, own_template, parsed).await
    }

    pub(crate) async fn with_settings(
        files: &ModelFiles,
        settings: &Settings,
        own_template: Option<&str>,
        parsed: Option<ToolFormat>,
    ) -> Result<Option<Self>> {
        let sources = match own_template {
            Some(text) => {
                Sources { default: Some(Source { origin: "--chat-template", text: text.into() }), tool_use: None }
            }
            None => files::templates(files, settings).await?,
        };
        Self::new(sources, &settings.special_tokens, parsed)
    }

    fn new(sources: Sources, special_tokens: &Map<String, Value>, parsed: Option<ToolFormat>) -> Result<Option<Self>> {
        let load =
            |source: Option<Source>| source.map(|source| Renderer::new(source, special_tokens, parsed)).transpose();
        let without_tools = load(sources.default)?;
        let with_tools = load(sources.tool_use)?.or_else(|| without_tools.clone());
        Ok(with_tools.map(|with_tools| Self { without_tools, with_tools }))
    }

    /// The source of the template that is used with tools.
    pub fn source(&self) -> &str {
        &self.with_tools.source
    }

    /// Whether the model is asked to write calls in a format that is not the template's: the chosen one, or Hermes's.
    pub fn inlines_calls(&self) -> bool {
        self.with_tools.findings.adaptations.contains(&Adaptation::InlineCalls)
    }

    /// Whether a template reads this variable, with tools or without.
    pub fn reads(&self, variable: &str) -> bool {
        self.renderers().any(|renderer| renderer.template.reads(variable))
    }

    /// Whether a system message after the first turn is neither refused nor dropped.
    pub fn takes_later_system(&self) -> bool {
        self.renderers().all(|renderer| renderer.findings.takes_later_system)
    }

    /// Whether two user messages in a row are both shown.
    pub fn takes_repeated_user(&self) -> bool {
        self.renderers().all(|renderer| renderer.findings.takes_repeated_user)
    }

    fn renderers(&self) -> impl Iterator<Item = &Renderer> {
        self.without_tools.iter().chain([&self.with_tools])
    }

    pub fn render(&self, conversation: Conversation, memory: &Reservation) -> Result<String> {
        let Conversation { messages, mut tools, add_generation_prompt, continue_final_message, variables } =
            conversation;
        let renderer = if tools.is_empty() { self.without_tools.as_ref() } else { Some(&self.with_tools) };
        let Renderer { template, findings, .. } =
            renderer.context("this model has a chat template only for requests with tools")?;
        let mut messages = messages.into_iter().map(without_nulls).collect::<Result<Vec<_>>>()?;
        let _copies = memory.scratch(messages.iter().map(adapt::memory_for_reasoning).sum())?;
        let unfinished = messages.last_mut().filter(|_| continue_final_message).map(|last| {
            let text = message::text(last, "content").trim_matches(is_space).to_owned();
            message::append(last, END_MARK);
            text
        });
        adapt::adapt(&findings.adaptations, findings.format, &mut messages, &mut tools)?;
        let variables = variables::variables(template, messages, tools, add_generation_prompt, variables)?;
        let mut prompt = template.render(&variables, memory)?;
        if let Some(text) = unfinished {
            let end = end_of_final_message(&prompt).filter(|_| prompt.contains(&text));
            prompt.truncate(end.context("the chat template leaves out the final message, so it cannot be continued")?);
        }
        Ok(prompt)
    }
}

fn without_nulls(message: Value) -> Result<Message> {
    let Value::Object(mut message) = message else { bail!("a message must be an object") };
    message.retain(|_, value| !value.is_null());
    Ok(message)
}

fn end_of_final_message(prompt: &str) -> Option<usize> {
    let (before, mark) = prompt.split_at(prompt.rfind(END_MARK.trim_end())?);
    // A template that trimmed the mark's space would have trimmed the message's too.
    Some(if mark.starts_with(END_MARK) { before.len() } else { before.trim_end_matches(is_space).len() })
}
