//! From what a request gives as its prompt to tokens that the model can take.

use super::{ApiError, Service};
use shardwright_text::{Conversation, Decoder, Specials};

#[derive(Debug)]
pub enum Input {
    Text(String),
    Tokens(Vec<u32>),
    Chat(Conversation),
}

/// How to treat each input.
#[derive(Clone, Copy, Debug)]
pub struct Encoding {
    /// The parameter that holds the inputs.
    pub param: &'static str,
    pub add_special_tokens: bool,
    /// Keeps only so many tokens, from the end.
    pub truncate: Option<usize>,
    pub echo: bool,
}

pub struct Prompt {
    pub tokens: Vec<u32>,
    pub echo: Option<Echo>,
    /// The output continues its text, and is not a new message.
    pub is_continued: bool,
}

pub struct Echo {
    pub text: String,
    /// The character at which each token starts.
    pub offsets: Vec<usize>,
}

impl Encoding {
    pub fn prompt(self, input: Input, service: &Service) -> Result<Prompt, ApiError> {
        let (text, refuse) = (&service.text, |problem| ApiError::invalid(self.param, problem));
        let is_continued = !matches!(&input, Input::Chat(chat) if !chat.continue_final_message);
        let (mut tokens, mut echo) = match input {
            Input::Tokens(tokens) => (tokens, None),
            Input::Text(words) => self.encode(words, service)?,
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
            echo = Some(spell_out(&tokens, service).map_err(refuse)?);
        }
        Ok(Prompt { tokens, echo, is_continued })
    }

    fn encode(self, words: String, service: &Service) -> Result<(Vec<u32>, Option<Echo>), ApiError> {
        let (text, context) = (&service.text, service.plan.max_context_tokens() as usize);
        // Megabytes take seconds to tokenize, which is a long wait for a certain refusal.
        if self.truncate.is_none() && words.len() / text.vocabulary.longest_token > context {
            let problem = format!("{} bytes of text exceed the context of {context} tokens", words.len());
            return Err(ApiError::too_long(self.param, problem));
        }
        let refuse = |problem| ApiError::invalid(self.param, problem);
        if !self.echo {
            return Ok((text.encode(&words, self.add_special_tokens).map_err(refuse)?, None));
        }
        let spans = text.encode_with_spans(&words, self.add_special_tokens).map_err(refuse)?;
        let (tokens, offsets) = spans.into_iter().map(|(token, span)| (token, span.start)).unzip();
        Ok((tokens, Some(Echo { text: words, offsets })))
    }
}

pub fn check_vocabulary(param: &str, mut tokens: impl Iterator<Item = u32>, size: usize) -> Result<(), ApiError> {
    let outside = tokens.find(|token| *token as usize >= size);
    let refuse = |token| ApiError::invalid(param, format!("token {token} is outside the model's vocabulary of {size}"));
    outside.map(refuse).map_or(Ok(()), Err)
}

fn spell_out(tokens: &[u32], service: &Service) -> anyhow::Result<Echo> {
    let mut decoder = Decoder::new(service.text.clone(), &[], Specials::All);
    let (mut echo, mut length) = (Echo { text: String::new(), offsets: Vec::new() }, 0);
    for token in tokens {
        let fresh = decoder.push(*token)?;
        echo.offsets.push(length);
        length += fresh.chars().count();
        echo.text += &fresh;
    }
    echo.text += &decoder.pending()?;
    Ok(echo)
}
