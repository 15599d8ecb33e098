//! TGI's request body, and how it becomes a `GenerationRequest`.

use schemars::JsonSchema;
use serde::Deserialize;
use shardwright_engine::{Penalties, Sampling, SamplingParams};
use shardwright_text::{Framing, StopFilter};

use crate::body::{Count, JsonParser, merged, number};
use crate::constraint::ResponseFormat;
use crate::decoding::{Decoding, ONLY_FOR_ENCODER_DECODER};
use crate::defaults::SamplingDefaults;
use crate::encoder_input::PROMPT_IS_NOT_DECODED;
use crate::error::ApiError;
use crate::generation_config::{BeamFields, EncoderDecoderFields, GenerationConfig, LengthFields};
use crate::limits;
use crate::prompt::Input;
use crate::request::{GenerationRequest, MaxTokens, ModelInfo, SamplingOptions};
use crate::sampling::{Penalty, Probability, RepetitionPenalty, Stops, seed, top_k};

number!(Temperature, 0.0..=100.0);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GenerateRequest {
    inputs: String,
    /// Not one of TGI's. The gateway routes by it, and `adapter_id` outranks it.
    model: Option<String>,
    parameters: Option<GenerateParameters>,
    /// Only `POST /` reads it.
    stream: Option<bool>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[schemars(transform = merged)]
struct GenerateParameters(TgiFields, BeamFields, EncoderDecoderFields, LengthFields);

/// TGI's own. The others are only for an encoder-decoder model.
#[derive(Default, Deserialize, JsonSchema)]
#[schemars(inline)]
struct TgiFields {
    /// By default an encoder-decoder checkpoint's limit, or else the rest of the context.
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
    /// Keeps so many tokens, from the end of the prompt, or for an encoder from its start.
    truncate: Option<Count<1>>,
    return_full_text: Option<bool>,
    details: Option<bool>,
    decoder_input_details: Option<bool>,
    top_n_tokens: Option<Count<0, { limits::TOP_LOGPROBS }>>,
    /// The name of a LoRA adapter.
    adapter_id: Option<String>,
    /// Must be false.
    watermark: Option<bool>,
}

/// The model that is asked for, and the options that affect only how the reply is formatted.
pub struct ReplyOptions {
    pub model: Option<String>,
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
        let GenerateParameters(mut given, beams, fields, lengths) = self.parameters.unwrap_or_default();
        if given.watermark == Some(true) {
            return Err(ApiError::invalid("parameters.watermark", "is not supported"));
        }
        let (sampling, samples) = given.sampling(GenerationConfig(beams, fields, lengths), model)?;
        let (prefill, choices) = (sampling.params.prompt_logprobs, given.best_of.map_or(1, |count| count.0));
        let options = ReplyOptions {
            model: given.adapter_id.take().or(self.model),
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
            grammar: constraint.map(|own| own.grammar(&Framing::default(), &model.text.vocabulary)).transpose()?,
            keeps_tokens: !options.stream && (options.details || choices > 1),
            ..GenerationRequest::new("inputs", vec![Input::Text(self.inputs)], sampling, model)
        };
        match given.max_new_tokens {
            Some(Count(tokens)) => request.set_max_tokens("parameters.max_new_tokens", MaxTokens::Explicit(tokens))?,
            None if model.is_encoder_decoder() => {}
            None => request.max_tokens = MaxTokens::Default(usize::MAX),
        }
        request.tokenize_params.truncate = given.truncate.map(|count| count.0);
        Ok((request, options))
    }
}

impl TgiFields {
    /// Also says whether it samples. TGI decodes greedily unless `do_sample` or a sampling parameter is set.
    fn sampling(&mut self, config: GenerationConfig, model: &ModelInfo) -> Result<(SamplingOptions, bool), ApiError> {
        let asks_for_sampling =
            self.do_sample == Some(true) || self.with(SamplingDefaults::none(), model)? != Sampling::default();
        let asked_min_tokens = config.2.min_new_tokens.map_or(0, |count| count.0);
        let decoding = self.decoding(config, asks_for_sampling, model)?;
        let samples = decoding.as_ref().map_or(asks_for_sampling, |own| own.samples);
        let defaults = decoding.as_ref().map_or(SamplingDefaults::none(), |own| own.sampling_defaults(model));
        let sampling = self.with(defaults, model)?;
        let params = SamplingParams {
            sampling: if asks_for_sampling || samples { sampling } else { Sampling { temperature: 0.0, ..sampling } },
            penalties: Penalties {
                repetition: self
                    .repetition_penalty
                    .map(|own| own.0)
                    .or(defaults.get("repetition_penalty"))
                    .unwrap_or(1.0),
                frequency: self.frequency_penalty.map_or(0.0, |own| own.0),
                ..Penalties::default()
            },
            end_tokens: model.text.end_tokens.clone(),
            alternatives: self.top_n_tokens.map_or(0, |count| count.0),
            prompt_logprobs: self.decoder_input_details == Some(true),
            ..SamplingParams::default()
        };
        let mut options = SamplingOptions {
            params,
            seed: seed(self.seed),
            stops: StopFilter::new(self.stop.take().unwrap_or_default().0, true),
            stop_tokens: Vec::new(),
            includes_stop_token: false,
            skip_special_tokens: true,
            asked_min_tokens,
            encoder_decoder: None,
        };
        decoding.map_or(Ok(()), |own| own.apply(&mut options, model))?;
        Ok((options, samples))
    }

    fn with(&self, defaults: &SamplingDefaults, model: &ModelInfo) -> Result<Sampling, ApiError> {
        let count = self.top_k.or(defaults.get("top_k").map(|count| count as i64));
        Ok(Sampling {
            temperature: self.temperature.map(|own| own.0).or(defaults.get("temperature")).unwrap_or(1.0),
            top_p: self.top_p.map(|own| own.0).or(defaults.get("top_p")).unwrap_or(1.0),
            top_k: top_k("parameters.top_k", count, model.text.vocabulary.size)?,
            typical_p: self.typical_p.map_or(1.0, |own| own.0),
            min_p: defaults.get("min_p").unwrap_or(0.0),
        })
    }

    /// `None` for a decoder-only model, whose generation config TGI does not read.
    fn decoding(
        &self,
        mut config: GenerationConfig,
        asks_for_sampling: bool,
        model: &ModelInfo,
    ) -> Result<Option<Decoding>, ApiError> {
        if !model.is_encoder_decoder() {
            let refuse = |name| Err(ApiError::invalid(&format!("parameters.{name}"), ONLY_FOR_ENCODER_DECODER));
            return config.first_given().map_or(Ok(None), refuse);
        }
        if self.decoder_input_details == Some(true) {
            return Err(ApiError::invalid("parameters.decoder_input_details", PROMPT_IS_NOT_DECODED));
        }
        // TGI's clients send a `do_sample` of false beside a temperature, and mean sampling.
        config.1.do_sample = self.do_sample.filter(|samples| *samples);
        let compares_samples = self.best_of.is_some_and(|count| count.0 > 1);
        let implies_sampling = match self.temperature {
            Some(Temperature(0.0)) => Some(false),
            _ => (asks_for_sampling || compares_samples).then_some(true).or(self.do_sample),
        };
        let decoding = Decoding::new(config, implies_sampling, model)?;
        if compares_samples && decoding.beams.is_some() {
            return Err(ApiError::invalid("parameters.best_of", "is not supported in a beam search"));
        }
        Ok(Some(decoding))
    }
}
