//! TGI's body, validated into an order.

use serde_json::Value;

use crate::constraint::Asked;
use crate::fields::Fields;
use crate::order::{Length, Model, Order};
use crate::prompt::{Encoding, Input};
use crate::{ApiError, limits};
use shardwright_engine::{Penalties, Sampling, SamplingParams};
use shardwright_text::StopFilter;

/// What the reply should look like.
pub struct Wants {
    pub stream: bool,
    pub details: bool,
    pub prefill: bool,
    pub top_tokens: bool,
    /// The prompt, if the text is to start with it.
    pub lead: String,
    /// None for a greedy choice.
    pub seed: Option<u64>,
}

/// `stream` is what the route has decided, if anything.
pub fn parse(mut body: Fields, stream: Option<bool>, model: &Model) -> Result<(Order, Wants), ApiError> {
    let (input, asks_to_stream): (String, _) = (body.require("inputs")?, body.flag("stream")?);
    let mut fields = body.nested("parameters")?;
    body.finish()?;

    let asked = Sampling {
        temperature: fields.within("temperature", 0.0..=100.0)?.unwrap_or(1.0),
        top_p: fields.within("top_p", 0.0..=1.0)?.unwrap_or(1.0),
        top_k: fields.top_k(model.vocabulary)?,
        min_p: 0.0,
    };
    // TGI is greedy unless it is told to sample, or how.
    let samples = fields.flag("do_sample")? || asked != Sampling::default();
    let (seed, prefill) = (fields.seed()?, fields.flag("decoder_input_details")?);
    let settings = SamplingParams {
        sampling: if samples { asked } else { Sampling { temperature: 0.0, ..asked } },
        penalties: Penalties {
            repetition: fields.within("repetition_penalty", 0.01..=100.0)?.unwrap_or(1.0),
            frequency: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            ..Penalties::default()
        },
        end_tokens: model.end_tokens.clone(),
        alternatives: fields.count("top_n_tokens", 0..=limits::ALTERNATIVES)?.unwrap_or(0),
        prompt_logprobs: prefill,
        ..SamplingParams::default()
    };
    let wants = Wants {
        stream: stream.unwrap_or(asks_to_stream),
        details: fields.flag("details")? || prefill,
        prefill,
        top_tokens: settings.alternatives > 0,
        lead: if fields.flag("return_full_text")? { input.clone() } else { String::new() },
        seed: samples.then_some(seed),
    };
    let truncate = fields.count("truncate", 1..=usize::MAX)?;
    let order = Order {
        inputs: vec![Input::Text(input)],
        encoding: Encoding { param: "inputs", add_special_tokens: true, truncate, echo: false },
        choices: fields.count("best_of", 1..=limits::CHOICES)?.unwrap_or(1),
        length: fields.count("max_new_tokens", 1..=usize::MAX)?.map_or(Length::Default(usize::MAX), Length::Asked),
        seed,
        settings,
        grammar: Asked::in_format(&mut fields, "grammar")?,
        stops: StopFilter::new(fields.stops()?, true),
        skip_special_tokens: true,
        calls: None,
    };
    if wants.stream && (order.choices > 1 || prefill) {
        return Err(fields.invalid(if prefill { "decoder_input_details" } else { "best_of" }, "cannot be streamed"));
    }
    fields.refuse_the_rest(changes_nothing).map(|()| (order, wants))
}

fn changes_nothing(name: &str, value: &Value) -> bool {
    (name == "watermark" && *value == false) || (name == "typical_p" && value.as_f64() == Some(1.0))
}
