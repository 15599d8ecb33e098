//! Turns a prompt (text, token ids or a chat) into validated tokens.

use serde_json::Value;
use shardwright_engine::{Reservation, Scratch};
use shardwright_text::{Conversation, Detokenizer, SpecialTokens, TextProcessor, Wanted};

use crate::error::ApiError;
use crate::server::Service;
use crate::token_ids::check_vocabulary;

/// An echo's text and offsets are kept, and copied for the choice that is being written.
const ECHO_COPIES: usize = 3;

#[derive(Debug)]
pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Conversation),
}

impl Input {
    /// Reads OpenAI's `prompt`, or the `input` of its embeddings.
    pub fn list(param: &str, value: Value) -> Result<Vec<Self>, ApiError> {
        let one = |value: Value| match value {
            Value::String(text) => Some(Self::Text(text)),
            tokens => serde_json::from_value(tokens).ok().map(Self::Tokens),
        };
        let inputs = match value {
            Value::Array(several) if several.first().is_some_and(|first| !first.is_number()) => {
                several.into_iter().map(one).collect()
            }
            value => one(value).map(|input| vec![input]),
        };
        inputs.ok_or_else(|| ApiError::invalid(param, "must be a string or a list of token ids, or a list of either"))
    }
}

/// How to tokenize each input.
#[derive(Clone, Copy, Debug)]
pub struct TokenizeParams {
    /// The name of the parameter that holds the inputs, for error messages.
    pub param: &'static str,
    pub add_special_tokens: bool,
    /// Keeps only this many tokens: from the end, or for an encoder from the start of anything but a chat.
    pub truncate: Option<usize>,
    pub echo: bool,
}

pub struct Prompt {
    /// For an encoder-decoder model, the encoder's input.
    pub tokens: Vec<u32>,
    pub echo: Option<Echo>,
    /// True if the output continues the prompt's text, and false if it starts a new chat message.
    pub is_continued: bool,
    /// Whether the chat template has opened a thought, which the output then starts in.
    pub opens_thought: bool,
    /// Whether the model writes a line break before its thought.
    pub breaks_line: bool,
}

pub struct Echo {
    pub text: String,
    /// The character at which each token starts.
    pub offsets: Vec<usize>,
}

/// A chat's text, and the memory that is reserved for it.
pub fn render_chat(
    chat: Conversation,
    param: &str,
    text: &TextProcessor,
    memory: &Reservation,
) -> Result<(String, Scratch), ApiError> {
    let rendered = text.chat().and_then(|own| own.render(chat, memory));
    let prompt = rendered.map_err(|error| ApiError::in_param(param, error))?;
    let scratch = memory.scratch(prompt.len())?;
    Ok((prompt, scratch))
}

impl TokenizeParams {
    /// The prompt fits the context, and `memory` has grown by its size.
    pub fn prompt(self, input: Input, service: &Service, memory: &Reservation) -> Result<Prompt, ApiError> {
        let (text, refuse) = (&service.text, |error| ApiError::in_param(self.param, error));
        let is_continued = !matches!(&input, Input::Chat(chat) if !chat.continue_final_message);
        let (mut opens_thought, mut breaks_line) = (false, false);
        let (mut tokens, mut echo) = match input {
            Input::Tokens(tokens) => (tokens, None),
            Input::Text(prompt_text) => self.encode(prompt_text, service, memory)?,
            Input::Chat(chat) => {
                let last = chat.messages.last();
                let continues_answer = is_continued && last.is_some_and(|last| last["role"] == "assistant");
                let last_message = last.and_then(|last| last["content"].as_str()).unwrap_or_default();
                let _copy = memory.scratch(last_message.len())?;
                let last_message = last_message.to_owned();
                let (prompt_text, _memory) = render_chat(chat, self.param, text, memory)?;
                opens_thought = text.reasoning_format.is_open_in(&prompt_text, &last_message, continues_answer);
                breaks_line = text.reasoning_format.follows_line_break(&prompt_text);
                self.encode(prompt_text, service, memory)?
            }
        };
        if let Some(excess) = self.truncate.and_then(|kept| tokens.len().checked_sub(kept)).filter(|excess| *excess > 0)
        {
            (tokens, echo) = (tokens.split_off(excess), None);
        }
        if tokens.is_empty() {
            return Err(ApiError::invalid(self.param, "is empty"));
        }
        let context = service.plan.max_context_tokens() as usize;
        if tokens.len() > context {
            let problem = format!("{} or more tokens exceed the context of {context} tokens", tokens.len());
            return Err(ApiError::too_long(self.param, problem, context));
        }
        check_vocabulary(self.param, tokens.iter().copied(), text.vocabulary.size)?;
        memory.grow(tokens.capacity() * size_of::<u32>())?;
        match &echo {
            Some(Echo { text, offsets }) => memory.grow(ECHO_COPIES * (text.len() + size_of_val(&offsets[..])))?,
            None if self.echo => echo = Some(detokenize(&tokens, service, memory).map_err(refuse)?),
            None => {}
        }
        Ok(Prompt { tokens, echo, is_continued, opens_thought, breaks_line })
    }

    /// Tokenizes no more of the text than the context could hold.
    fn encode(
        self,
        prompt_text: String,
        service: &Service,
        memory: &Reservation,
    ) -> Result<(Vec<u32>, Option<Echo>), ApiError> {
        let (text, context) = (&service.text, service.plan.max_context_tokens() as usize);
        let truncate = self.truncate.filter(|kept| *kept <= context);
        if truncate.is_none() && prompt_text.len() / text.vocabulary.longest_token > context {
            let problem = format!("{} bytes of text exceed the context of {context} tokens", prompt_text.len());
            return Err(ApiError::too_long(self.param, problem, context));
        }
        let wanted = truncate.map_or(Wanted::First(context + 1), Wanted::Last);
        let encoding = text.encode(&prompt_text, self.add_special_tokens, wanted, memory);
        let spans = &encoding.map_err(|error| ApiError::in_param(self.param, error))?.spans;
        let offsets = || spans.iter().map(|span| span.characters.start as usize).collect();
        let echo = self.echo.then(|| Echo { text: prompt_text, offsets: offsets() });
        Ok((spans.iter().map(|span| span.token).collect(), echo))
    }
}

fn detokenize(tokens: &[u32], service: &Service, memory: &Reservation) -> anyhow::Result<Echo> {
    let mut detokenizer = Detokenizer::new(service.text.vocabulary.clone(), &[], SpecialTokens::All);
    let (mut echo, mut length) = (Echo { text: String::new(), offsets: Vec::new() }, 0);
    for token in tokens {
        let new_text = detokenizer.push(*token)?;
        memory.grow(ECHO_COPIES * (new_text.len() + size_of::<usize>()))?;
        echo.offsets.push(length);
        length += new_text.chars().count();
        echo.text += &new_text;
    }
    echo.text += &detokenizer.pending()?;
    Ok(echo)
}
