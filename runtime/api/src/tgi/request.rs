//! TGI's request body, and how it becomes a `GenerationRequest`.

use schemars::JsonSchema;
use serde::Deserialize;
use shardwright_engine::{Penalties, Sampling, SamplingParams};
use shardwright_text::{Framing, StopFilter};

use crate::body::{Count, JsonParser, number};
use crate::constraint::ResponseFormat;
use crate::error::ApiError;
use crate::limits;
use crate::prompt::Input;
use crate::request::{GenerationRequest, MaxTokens, ModelInfo, SamplingOptions};
use crate::sampling::{Penalty, Probability, RepetitionPenalty, Stops, seed, top_k};

number!(Temperature, 0.0..=100.0);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GenerateRequest {
    inputs: String,
    parameters: Option<GenerateParameters>,
    /// Only `POST /` reads it.
    stream: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct GenerateParameters {
    /// By default the rest of the context.
    max_new_tokens: Option<Count<1>>,
    /// Implied by `temperature`, `top_p`, `top_k` or `typical_p`.
    do_sample: Option<bool>,
    temperature: Option<Temperature>,
    top_p: Option<Probability>,
    top_k: Option<i64>,
    typical_p: Option<Probability>,
    repetition_penalty: Option<RepetitionPenalty>,
    frequency_penalty: Option<Penalty>,
    seed: Option<i128>,
    best_of: Option<Count<1, { limits::CHOICES }>>,
    stop: Option<Stops>,
    grammar: Option<ResponseFormat>,
    /// Keeps so many tokens, from the end of the prompt.
    truncate: Option<Count<1>>,
    return_full_text: Option<bool>,
    details: Option<bool>,
    decoder_input_details: Option<bool>,
    top_n_tokens: Option<Count<0, { limits::TOP_LOGPROBS }>>,
    /// Must be false.
    watermark: Option<bool>,
}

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

impl GenerateRequest {
    /// `stream` is `Some` if the route decides whether to stream, and `None` if the body does.
    pub fn parse(
        self,
        stream: Option<bool>,
        model: &ModelInfo,
        parser: &JsonParser,
    ) -> Result<(GenerationRequest, ReplyOptions), ApiError> {
        let mut given = self.parameters.unwrap_or_default();
        if given.watermark == Some(true) {
            return Err(ApiError::invalid("parameters.watermark", "is not supported"));
        }
        let (sampling, samples) = given.sampling(model)?;
        let (prefill, choices) = (sampling.params.prompt_logprobs, given.best_of.map_or(1, |count| count.0));
        let options = ReplyOptions {
            stream: stream.or(self.stream).unwrap_or(false),
            details: given.details == Some(true) || prefill,
            prefill,
            top_tokens: sampling.params.alternatives > 0,
            text_prefix: if given.return_full_text == Some(true) { self.inputs.clone() } else { String::new() },
            seed: samples.then_some(sampling.seed),
        };
        if options.stream && (choices > 1 || prefill) {
            let param = if prefill { "parameters.decoder_input_details" } else { "parameters.best_of" };
            return Err(ApiError::invalid(param, "cannot be streamed"));
        }
        let constraint = given.grammar.map(|format| format.constraint("grammar", parser)).transpose()?.flatten();
        let mut request = GenerationRequest {
            choices,
            max_tokens: given.max_new_tokens.map_or(MaxTokens::Default(usize::MAX), |own| MaxTokens::Explicit(own.0)),
            grammar: constraint.map(|own| own.grammar(&Framing::default(), &model.text.vocabulary)).transpose()?,
            keeps_tokens: !options.stream && (options.details || choices > 1),
            ..GenerationRequest::new("inputs", vec![Input::Text(self.inputs)], sampling, model)
        };
        request.tokenize_params.truncate = given.truncate.map(|count| count.0);
        Ok((request, options))
    }
}

impl GenerateParameters {
    /// Also says whether it samples. TGI decodes greedily unless `do_sample` or a sampling parameter is set.
    fn sampling(&mut self, model: &ModelInfo) -> Result<(SamplingOptions, bool), ApiError> {
        let asked = Sampling {
            temperature: self.temperature.map_or(1.0, |own| own.0),
            top_p: self.top_p.map_or(1.0, |own| own.0),
            top_k: top_k("parameters.top_k", self.top_k, model.text.vocabulary.size)?,
            typical_p: self.typical_p.map_or(1.0, |own| own.0),
            min_p: 0.0,
        };
        let samples = self.do_sample == Some(true) || asked != Sampling::default();
        let params = SamplingParams {
            sampling: if samples { asked } else { Sampling { temperature: 0.0, ..asked } },
            penalties: Penalties {
                repetition: self.repetition_penalty.map_or(1.0, |own| own.0),
                frequency: self.frequency_penalty.map_or(0.0, |own| own.0),
                ..Penalties::default()
            },
            end_tokens: model.text.end_tokens.clone(),
            alternatives: self.top_n_tokens.map_or(0, |count| count.0),
            prompt_logprobs: self.decoder_input_details == Some(true),
            ..SamplingParams::default()
        };
        let options = SamplingOptions {
            params,
            seed: seed(self.seed),
            stops: StopFilter::new(self.stop.take().unwrap_or_default().0, true),
            stop_tokens: Vec::new(),
            includes_stop_token: false,
            skip_special_tokens: true,
        };
        Ok((options, samples))
    }
}
