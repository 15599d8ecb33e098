use std::f32::consts::TAU;

use serde_json::Value;
use shardwright_ops::QueryScaling;

use crate::fields::{Fields, Parsed, as_positive};

/// Any other might change the output, so it is refused. `finetuned` is only a note.
#[rustfmt::skip]
const PARAMETERS: [&str; 17] = [
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings",
    "low_freq_factor", "high_freq_factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
    "truncate", "finetuned", "short_factor", "long_factor",
];

/// How positions rotate queries and keys.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Multiplies the rotated dimensions.
    pub magnitude: f32,
    frequencies: Vec<f32>,
    /// LongRoPE has other frequencies for a context beyond some length.
    long: Option<(u64, Vec<f32>)>,
    /// The context that YaRN stretches to, which configs often leave out of `max_position_embeddings`.
    pub(crate) reach: Option<u64>,
    /// YaRN's `mscale_all_dim`, by which latent attention multiplies whole queries and keys.
    pub(crate) magnitude_of_all: f32,
    pub(crate) query_scaling: Option<QueryScaling>,
}

impl Rope {
    /// Radians per position, for each rotated pair of a head's dimensions, when serving up to `context` tokens.
    pub fn frequencies(&self, context: u64) -> &[f32] {
        self.long.as_ref().filter(|(short, _)| context > *short).map_or(&self.frequencies, |(_, long)| long)
    }

    /// The longest context that gets LongRoPE's short factors.
    pub(crate) fn short_context(&self) -> Option<u64> {
        self.long.as_ref().map(|(short, _)| *short)
    }

    /// Rotates nothing.
    pub(crate) fn none() -> Self {
        Self::new(std::iter::empty())
    }

    fn new(frequencies: impl Iterator<Item = f32>) -> Self {
        Self {
            magnitude: 1.0,
            frequencies: frequencies.collect(),
            long: None,
            reach: None,
            magnitude_of_all: 1.0,
            query_scaling: None,
        }
    }
}

/// Where a config describes RoPE. Transformers 4 writes `rope_theta` beside `rope_scaling`; 5 puts both in
/// `rope_parameters`.
pub(crate) struct RopeFields<'a> {
    pub config: &'a Fields<'a>,
    pub theta: &'static str,
    pub parameters: Option<Fields<'a>>,
    pub scaling: Option<Fields<'a>>,
    /// The family can leave the end of each head unrotated.
    pub may_be_partial: bool,
    /// The field that counts the rotated dimensions, if no share of the head is stated.
    pub dims: Option<&'static str>,
    pub longrope_aliases: &'static [&'static str],
    /// The parameters that only this family may have.
    pub further: &'static [&'static str],
}

impl<'a> RopeFields<'a> {
    pub fn usual(config: &'a Fields) -> Parsed<Self> {
        let (parameters, scaling) = (config.nested("rope_parameters")?, config.nested("rope_scaling")?);
        Ok(Self {
            config,
            theta: "rope_theta",
            parameters,
            scaling,
            may_be_partial: false,
            dims: None,
            longrope_aliases: &[],
            further: &[],
        })
    }

    /// M-RoPE gives a token three positions. In text they are equal, which makes it plain RoPE.
    pub fn multimodal(config: &'a Fields) -> Parsed<Self> {
        Ok(Self { further: &["mrope_section", "mrope_interleaved", "interleaved"], ..Self::usual(config)? })
    }

    /// Transformers 5 writes RoPE's parameters for each type of layer.
    pub fn of_layer_type(config: &'a Fields, layer_type: &str) -> Parsed<Self> {
        let usual = Self::usual(config)?;
        let Some(by_type) = &usual.parameters else { return Ok(usual) };
        by_type.refuse_all_but(&["full_attention", "sliding_attention"])?;
        Ok(Self { parameters: by_type.nested(layer_type)?, ..usual })
    }

    fn theta_and_dims(&self, head_dim: u64) -> Parsed<(f32, u64)> {
        let mut theta = self.config.positive(self.theta)?.unwrap_or(10_000.0);
        let mut dims = self.rotated_dims(self.config, head_dim)?.or(self.stated_dims(head_dim)?).unwrap_or(head_dim);
        for place in self.parameters.iter().chain(&self.scaling) {
            theta = place.positive("rope_theta")?.unwrap_or(theta);
            dims = self.rotated_dims(place, head_dim)?.unwrap_or(dims);
        }
        Ok((theta, dims))
    }

    pub fn read_unscaled(&self, head_dim: u64) -> Parsed<Rope> {
        self.theta_and_dims(head_dim).map(|(theta, dims)| Rope::new(unscaled(theta, dims)))
    }

    pub fn read(&self, head_dim: u64) -> Parsed<Rope> {
        let (theta, dims) = self.theta_and_dims(head_dim)?;
        let Some(fields) = self.scaling.as_ref().or(self.parameters.as_ref()) else {
            return Ok(Rope::new(unscaled(theta, dims)));
        };
        let scaling = Scaling { config: self.config, fields, theta, dims };
        let kind = fields.either("rope_type", "type");
        let rope = match fields.text(kind)? {
            None if fields.get("factor").is_some() => Err(fields.missing("rope_type")),
            None | Some("default") => Ok(Rope::new(unscaled(theta, dims))),
            Some(name) if name == "longrope" || self.longrope_aliases.contains(&name) => scaling.longrope(),
            Some("mrope") if self.further.contains(&"mrope_section") => Ok(Rope::new(unscaled(theta, dims))),
            Some("proportional") => scaling.proportional(head_dim),
            Some("linear") => Ok(scaling.blend(fields.required_positive("factor")?, |_, _| 1.0)),
            Some("llama3") => scaling.llama3(),
            Some("yarn") => scaling.yarn(),
            Some(_) => Err(fields.unsupported(kind, "default, linear, llama3, yarn, longrope, proportional")),
        }?;
        let known = [&PARAMETERS, self.further].concat();
        self.parameters.iter().chain(&self.scaling).try_for_each(|place| place.refuse_all_but(&known))?;
        if !rope.frequencies.iter().chain(rope.frequencies(u64::MAX)).chain([&rope.magnitude]).all(|x| x.is_finite()) {
            return Err(fields.invalid(kind, "has parameters that give no finite rotation"));
        }
        Ok(Rope { query_scaling: scaling.query_scaling()?, ..rope })
    }

    fn stated_dims(&self, head_dim: u64) -> Parsed<Option<u64>> {
        let Some(field) = self.dims else { return Ok(None) };
        match self.config.count(field, head_dim)? {
            Some(dims) if dims % 2 == 1 => Err(self.config.invalid(field, "must be even")),
            dims => Ok(dims),
        }
    }

    fn rotated_dims(&self, place: &Fields, head_dim: u64) -> Parsed<Option<u64>> {
        const FIELD: &str = "partial_rotary_factor";
        // At full precision, so that it is rounded down as Python rounds it.
        let Some(share) = place.positive(FIELD)?.and(place.get(FIELD)).and_then(Value::as_f64) else { return Ok(None) };
        let may_be_partial = self.may_be_partial || place.get("rope_type").is_some_and(|kind| kind == "proportional");
        match (head_dim as f64 * share) as u64 {
            dims if dims != head_dim && !may_be_partial => Err(place.unsupported(FIELD, "1")),
            dims if (2..=head_dim).contains(&dims) && dims.is_multiple_of(2) => Ok(Some(dims)),
            dims => Err(place.invalid(FIELD, format!("must give an even part of {head_dim} dimensions, not {dims}"))),
        }
    }
}

fn unscaled(theta: f32, dims: u64) -> impl Iterator<Item = f32> {
    (0..dims / 2).map(move |pair| theta.powf((2 * pair) as f32 / dims as f32).recip())
}

/// The ways to stretch RoPE beyond the context that it was trained on.
struct Scaling<'a> {
    config: &'a Fields<'a>,
    fields: &'a Fields<'a>,
    theta: f32,
    dims: u64,
}

impl Scaling<'_> {
    /// Slows the long waves, keeps the short ones, and blends those between by how often they turn.
    fn llama3(&self) -> Parsed<Rope> {
        let few = self.fields.required_positive("low_freq_factor")?;
        let many = self.fields.required_positive("high_freq_factor")?;
        if many <= few {
            return Err(self.fields.invalid("high_freq_factor", "must be above `low_freq_factor`"));
        }
        let (factor, trained) = (self.fields.required_positive("factor")?, self.trained_positions()?);
        Ok(self.blend(factor, |_, frequency| (many - trained * frequency / TAU) / (many - few)))
    }

    /// As llama3, but blends by the pair's number, and sharpens attention.
    fn yarn(&self) -> Parsed<Rope> {
        let (fields, factor, trained) =
            (self.fields, self.fields.required_positive("factor")?, self.trained_positions()?);
        let pair_that_turns = |times: f32| self.dims as f32 / 2.0 * (trained / (times * TAU)).log(self.theta);
        let mut first = pair_that_turns(fields.positive("beta_fast")?.unwrap_or(32.0)).max(0.0);
        let mut last = pair_that_turns(fields.positive("beta_slow")?.unwrap_or(1.0)).min((self.dims - 1) as f32);
        if fields.flag("truncate")? != Some(false) {
            (first, last) = (first.floor(), last.ceil());
        }
        let ramp = if first == last { 0.001 } else { last - first };

        let growth = |rate: f32| 1.0 + 0.1 * rate * factor.max(1.0).ln();
        let (own, shared) = (self.unless_zero("mscale")?, self.unless_zero("mscale_all_dim")?);
        let magnitude = own.zip(shared).map_or(growth(1.0), |(own, shared)| growth(own) / growth(shared));
        Ok(Rope {
            magnitude: fields.positive("attention_factor")?.unwrap_or(magnitude),
            magnitude_of_all: shared.map_or(1.0, growth),
            reach: Some((factor * trained) as u64),
            ..self.blend(factor, |pair, _| (pair as f32 - first) / ramp)
        })
    }

    /// The pairs are those of the whole head, and only the first of them turn.
    fn proportional(&self, head_dim: u64) -> Parsed<Rope> {
        let factor = self.fields.positive("factor")?.unwrap_or(1.0);
        let frequency = |(pair, frequency)| if pair < self.dims / 2 { frequency / factor } else { 0.0 };
        Ok(Rope::new((0..).zip(unscaled(self.theta, head_dim)).map(frequency)))
    }

    fn query_scaling(&self) -> Parsed<Option<QueryScaling>> {
        let Some(beta) = self.unless_zero("llama_4_scaling_beta")? else { return Ok(None) };
        Ok(Some(QueryScaling { beta, period: (self.trained_positions()? as u32).max(1) }))
    }

    /// A positive number that a config may turn off with a zero.
    fn unless_zero(&self, name: &str) -> Parsed<Option<f32>> {
        if self.fields.get(name).and_then(Value::as_f64) == Some(0.0) { Ok(None) } else { self.fields.positive(name) }
    }

    /// Each pair has a factor of its own.
    fn longrope(&self) -> Parsed<Rope> {
        let slowed_by = |name: &str| {
            let factors = self.fields.list(name, "positive numbers", as_positive)?;
            let (factors, pairs) = (factors.ok_or_else(|| self.fields.missing(name))?, self.dims / 2);
            if factors.len() as u64 != pairs {
                return Err(self.fields.invalid(name, format!("must have {pairs} entries, not {}", factors.len())));
            }
            Ok(unscaled(self.theta, self.dims).zip(factors).map(|(frequency, factor)| frequency / factor))
        };
        let (short, trained) = (Rope::new(slowed_by("short_factor")?), self.trained_positions()?);
        let implied = self.config.required_positive("max_position_embeddings")? / trained;
        let magnitude = (1.0 + self.fields.positive("factor")?.unwrap_or(implied).max(1.0).log(trained)).sqrt();
        Ok(Rope {
            magnitude: self.fields.positive("attention_factor")?.unwrap_or(magnitude),
            long: Some((trained as u64, slowed_by("long_factor")?.collect())),
            ..short
        })
    }

    /// `slowed` says how much of `factor` applies to a pair and its frequency: none up to 0, and all from 1.
    fn blend(&self, factor: f32, slowed: impl Fn(usize, f32) -> f32) -> Rope {
        Rope::new(unscaled(self.theta, self.dims).enumerate().map(|(pair, frequency)| {
            let slowed = slowed(pair, frequency).clamp(0.0, 1.0);
            frequency * (1.0 - slowed + slowed / factor)
        }))
    }

    fn trained_positions(&self) -> Parsed<f32> {
        const FIELD: &str = "original_max_position_embeddings";
        let stated = self.config.positive(FIELD)?.or(self.fields.positive(FIELD)?);
        stated.map_or_else(|| self.config.required_positive("max_position_embeddings"), Ok)
    }
}
