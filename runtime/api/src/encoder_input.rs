//! Turns a prompt into the input of an encoder-decoder model's encoder.

use shardwright_engine::Reservation;
use shardwright_text::{EncodedInput, InputOptions, TargetLanguage, TextProcessor};

use crate::error::ApiError;
use crate::prompt::{Input, Prompt, TokenizeParams, render_chat};
use crate::token_ids;

pub const PROMPT_IS_NOT_DECODED: &str =
    "is not supported by an encoder-decoder model, whose decoder neither continues nor scores the prompt";

pub struct EncoderDecoderOptions {
    /// The decoder's whole prompt.
    pub decoder_start: u32,
    pub src_lang: Option<String>,
    pub tgt_lang: Option<String>,
    /// A parameter of the request that only the tokenizer could apply.
    pub needs_text: Option<&'static str>,
    /// Whether the model is multilingual, and only the prompt itself could still name the output's language.
    pub lacks_target: bool,
}

impl EncoderDecoderOptions {
    /// The prompt has up to `context` tokens, and `memory` has grown by its size.
    pub fn prompt(
        &self,
        input: Input,
        params: TokenizeParams,
        text: &TextProcessor,
        context: usize,
        memory: &Reservation,
    ) -> Result<Prompt, ApiError> {
        let TokenizeParams { param, add_special_tokens, truncate, .. } = params;
        let max_tokens = truncate.map_or(context, |kept| kept.min(context));
        let (src_lang, tgt_lang) = (self.src_lang.as_deref(), self.tgt_lang.as_deref());
        let refuse = |error| ApiError::in_param(param, error);
        let options =
            InputOptions { src_lang, tgt_lang, add_special_tokens, max_tokens, counts_excess: truncate.is_none() };
        let encode = |prompt: &str, max_tokens| {
            text.encode_input(prompt, InputOptions { max_tokens, ..options }, memory).map_err(refuse)
        };
        if self.lacks_target && !names_target(&input, text) {
            return Err(ApiError::invalid("tgt_lang", "is required, since this model translates into many languages"));
        }
        let counted = |EncodedInput { tokens, length, is_counted, .. }| (tokens, length, is_counted);
        let (tokens, length, is_counted) = match input {
            Input::Text(_) if !add_special_tokens && self.needs_text == Some("src_lang") => {
                return Err(ApiError::invalid("src_lang", "is a special token, and `add_special_tokens` is false"));
            }
            Input::Text(prompt) => counted(encode(&prompt, max_tokens)?),
            Input::Tokens(mut tokens) => {
                if let Some(language) = self.needs_text {
                    return Err(ApiError::invalid(language, "needs a prompt of text; token ids are used as they are"));
                }
                let length = tokens.len();
                token_ids::truncate(&mut tokens, max_tokens, &encode("", context)?.tokens);
                (tokens, length, true)
            }
            Input::Chat(chat) => {
                let (prompt, _memory) = render_chat(chat, param, text, memory)?;
                counted(text.encode_chat_input(&prompt, options, memory).map_err(refuse)?)
            }
        };
        if length > context && truncate.is_none() {
            let more = if is_counted { "" } else { " or more" };
            let problem = format!(
                "{length}{more} tokens exceed the encoder's limit of {context}, and no truncation was asked for"
            );
            return Err(ApiError::too_long(param, problem, context));
        }
        if tokens.is_empty() {
            return Err(ApiError::invalid(param, "is empty"));
        }
        token_ids::check_vocabulary(param, tokens.iter().copied(), text.vocabulary.size)?;
        memory.grow(tokens.capacity() * size_of::<u32>())?;
        Ok(Prompt { tokens, echo: None, is_continued: false, opens_thought: false, breaks_line: false })
    }
}

/// A prompt for Marian may start with its target, as in `>>fra<< Hello`.
fn names_target(input: &Input, text: &TextProcessor) -> bool {
    let start = match input {
        Input::Text(prompt) => prompt,
        Input::Tokens(tokens) => &tokens.first().map(|token| text.vocabulary.token_str(*token)).unwrap_or_default(),
        Input::Chat(_) => return false,
    };
    let code = start.strip_prefix(">>").and_then(|rest| Some(rest.split_once("<<")?.0));
    code.zip(text.languages()).is_some_and(|(code, all)| matches!(all.target(code), Ok(TargetLanguage::InInput)))
}
