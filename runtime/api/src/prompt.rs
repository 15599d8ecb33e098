//! Turns a prompt (text, token ids or a chat) into validated tokens.

use shardwright_text::{Conversation, Detokenizer, SpecialTokens};

use crate::error::ApiError;
use crate::server::Service;

#[derive(Debug)]
pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Conversation),
}

/// How to tokenize each input.
#[derive(Clone, Copy, Debug)]
pub struct TokenizeParams {
    /// The name of the parameter that holds the inputs, for error messages.
    pub param: &'static str,
    pub add_special_tokens: bool,
    /// Keeps only this many tokens, from the end.
    pub truncate: Option<usize>,
    pub echo: bool,
}

pub struct Prompt {
    pub tokens: Vec<u32>,
    pub echo: Option<Echo>,
    /// True if the output continues the prompt's text, and false if it starts a new chat message.
    pub is_continued: bool,
}

pub struct Echo {
    pub text: String,
    /// The character at which each token starts.
    pub offsets: Vec<usize>,
}

impl TokenizeParams {
    pub fn prompt(self, input: Input, service: &Service) -> Result<Prompt, ApiError> {
        let (text, refuse) = (&service.text, |problem| ApiError::invalid(self.param, problem));
        let is_continued = !matches!(&input, Input::Chat(chat) if !chat.continue_final_message);
        let (mut tokens, mut echo) = match input {
            Input::Tokens(tokens) => (tokens, None),
            Input::Text(prompt_text) => self.encode(prompt_text, service)?,
            Input::Chat(chat) => self.encode(text.chat().and_then(|own| own.render(chat)).map_err(refuse)?, service)?,
        };
        if let Some(excess) = self.truncate.and_then(|kept| tokens.len().checked_sub(kept)).filter(|excess| *excess > 0)
        {
            (tokens, echo) = (tokens.split_off(excess), None);
        }
        if tokens.is_empty() {
            return Err(ApiError::invalid(self.param, "is empty"));
        }
        check_vocabulary(self.param, tokens.iter().copied(), text.vocabulary.size)?;
        if self.echo && echo.is_none() {
            echo = Some(detokenize(&tokens, service).map_err(refuse)?);
        }
        Ok(Prompt { tokens, echo, is_continued })
    }

    fn encode(self, prompt_text: String, service: &Service) -> Result<(Vec<u32>, Option<Echo>), ApiError> {
        let (text, context) = (&service.text, service.plan.max_context_tokens() as usize);
        // Reject text that cannot possibly fit before tokenizing it, which takes seconds for megabytes.
        if self.truncate.is_none() && prompt_text.len() / text.vocabulary.longest_token > context {
            let problem = format!("{} bytes of text exceed the context of {context} tokens", prompt_text.len());
            return Err(ApiError::too_long(self.param, problem));
        }
        let refuse = |problem| ApiError::invalid(self.param, problem);
        if !self.echo {
            return Ok((text.encode(&prompt_text, self.add_special_tokens).map_err(refuse)?, None));
        }
        let spans = text.encode_with_spans(&prompt_text, self.add_special_tokens).map_err(refuse)?;
        let (tokens, offsets) = spans.into_iter().map(|(token, span)| (token, span.start)).unzip();
        Ok((tokens, Some(Echo { text: prompt_text, offsets })))
    }
}

pub fn check_vocabulary(param: &str, mut tokens: impl Iterator<Item = u32>, size: usize) -> Result<(), ApiError> {
    let outside = tokens.find(|token| *token as usize >= size);
    let refuse = |token| ApiError::invalid(param, format!("token {token} is outside the model's vocabulary of {size}"));
    outside.map(refuse).map_or(Ok(()), Err)
}

fn detokenize(tokens: &[u32], service: &Service) -> anyhow::Result<Echo> {
    let mut detokenizer = Detokenizer::new(service.text.clone(), &[], SpecialTokens::All);
    let (mut echo, mut length) = (Echo { text: String::new(), offsets: Vec::new() }, 0);
    for token in tokens {
        let new_text = detokenizer.push(*token)?;
        echo.offsets.push(length);
        length += new_text.chars().count();
        echo.text += &new_text;
    }
    echo.text += &detokenizer.pending()?;
    Ok(echo)
}
