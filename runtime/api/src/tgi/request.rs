//! Parses TGI's request body into a `GenerationRequest`.

use serde_json::Value;
use shardwright_engine::{Penalties, Sampling, SamplingParams};
use shardwright_text::StopFilter;

use crate::constraint::StructuredOutput;
use crate::error::ApiError;
use crate::fields::Fields;
use crate::limits;
use crate::prompt::{Input, TokenizeParams};
use crate::request::{GenerationRequest, MaxTokens, ModelInfo};

/// The options that affect only how the reply is formatted.
pub struct ReplyOptions {
    pub stream: bool,
    pub details: bool,
    pub prefill: bool,
    pub top_tokens: bool,
    /// What `generated_text` starts with: the prompt with `return_full_text`, and otherwise nothing.
    pub text_prefix: String,
    /// `None` for greedy decoding.
    pub seed: Option<u64>,
}

/// `stream` is `Some` if the route decides whether to stream, and `None` if the body does.
pub fn parse(
    mut body: Fields,
    stream: Option<bool>,
    model: &ModelInfo,
) -> Result<(GenerationRequest, ReplyOptions), ApiError> {
    let (input, asks_to_stream): (String, _) = (body.require("inputs")?, body.flag("stream")?);
    let mut fields = body.nested("parameters")?;
    body.finish()?;

    let asked = Sampling {
        temperature: fields.within("temperature", 0.0..=100.0)?.unwrap_or(1.0),
        top_p: fields.within("top_p", 0.0..=1.0)?.unwrap_or(1.0),
        top_k: fields.top_k(model.vocabulary)?,
        min_p: 0.0,
    };
    // TGI decodes greedily unless `do_sample` or a sampling parameter is set.
    let samples = fields.flag("do_sample")? || asked != Sampling::default();
    let (seed, prefill) = (fields.seed()?, fields.flag("decoder_input_details")?);
    let params = SamplingParams {
        sampling: if samples { asked } else { Sampling { temperature: 0.0, ..asked } },
        penalties: Penalties {
            repetition: fields.within("repetition_penalty", 0.01..=100.0)?.unwrap_or(1.0),
            frequency: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            ..Penalties::default()
        },
        end_tokens: model.end_tokens.clone(),
        alternatives: fields.count("top_n_tokens", 0..=limits::TOP_LOGPROBS)?.unwrap_or(0),
        prompt_logprobs: prefill,
        ..SamplingParams::default()
    };
    let options = ReplyOptions {
        stream: stream.unwrap_or(asks_to_stream),
        details: fields.flag("details")? || prefill,
        prefill,
        top_tokens: params.alternatives > 0,
        text_prefix: if fields.flag("return_full_text")? { input.clone() } else { String::new() },
        seed: samples.then_some(seed),
    };
    let truncate = fields.count("truncate", 1..=usize::MAX)?;
    let choices = fields.count("best_of", 1..=limits::CHOICES)?.unwrap_or(1);
    let request = GenerationRequest {
        inputs: vec![Input::Text(input)],
        tokenize_params: TokenizeParams { param: "inputs", add_special_tokens: true, truncate, echo: false },
        choices,
        max_tokens: fields
            .count("max_new_tokens", 1..=usize::MAX)?
            .map_or(MaxTokens::Default(usize::MAX), MaxTokens::Explicit),
        seed,
        params,
        grammar: StructuredOutput::in_format(&mut fields, "grammar")?,
        stops: StopFilter::new(fields.stops()?, true),
        skip_special_tokens: true,
        calls: None,
        keeps_tokens: !options.stream && (options.details || choices > 1),
    };
    if options.stream && (request.choices > 1 || prefill) {
        return Err(fields.invalid(if prefill { "decoder_input_details" } else { "best_of" }, "cannot be streamed"));
    }
    fields.refuse_unknown(is_no_op).map(|()| (request, options))
}

fn is_no_op(name: &str, value: &Value) -> bool {
    (name == "watermark" && *value == false) || (name == "typical_p" && value.as_f64() == Some(1.0))
}
