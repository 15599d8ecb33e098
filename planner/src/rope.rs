use std::f32::consts::TAU;

use crate::fields::{ConfigError, Fields};

/// How positions rotate queries and keys.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    theta: f32,
    scaling: Scaling,
}

#[derive(Clone, Debug, PartialEq)]
enum Scaling {
    None,
    /// Slows the long waves by `factor`, keeps the short ones, and blends those between.
    Llama3 {
        factor: f32,
        low_turns: f32,
        high_turns: f32,
        trained_positions: f32,
    },
}

impl Rope {
    /// Transformers 4 writes `rope_theta` beside `rope_scaling`; 5 puts both in `rope_parameters`.
    pub(crate) fn parse(config: &Fields) -> Result<Self, ConfigError> {
        let (scaling, parameters) = (config.nested("rope_scaling")?, config.nested("rope_parameters")?);
        let mut theta = 10_000.0;
        for place in [Some(config), parameters.as_ref(), scaling.as_ref()].into_iter().flatten() {
            theta = place.positive("rope_theta")?.unwrap_or(theta);
            if place.positive("partial_rotary_factor")?.is_some_and(|factor| factor != 1.0) {
                return Err(place.unsupported("partial_rotary_factor", "1"));
            }
        }
        let scaling = scaling.or(parameters).map_or(Ok(Scaling::None), |fields| Scaling::parse(&fields))?;
        Ok(Self { theta, scaling })
    }

    /// Radians per position, for each pair of a head's dimensions.
    pub fn frequencies(&self, head_dim: u64) -> Vec<f32> {
        let base = |pair: u64| self.theta.powf((2 * pair) as f32 / head_dim as f32).recip();
        (0..head_dim / 2).map(|pair| self.scaling.apply(base(pair))).collect()
    }
}

impl Scaling {
    fn parse(fields: &Fields) -> Result<Self, ConfigError> {
        let kind = if fields.get("rope_type").is_some() { "rope_type" } else { "type" };
        match fields.text(kind)? {
            None if fields.get("factor").is_some() => Err(fields.missing("rope_type")),
            None | Some("default") => Ok(Self::None),
            Some("llama3") => {
                let low_turns = fields.required_positive("low_freq_factor")?;
                let high_turns = fields.required_positive("high_freq_factor")?;
                if high_turns <= low_turns {
                    return Err(fields.invalid("high_freq_factor", "must be above `low_freq_factor`"));
                }
                let factor = fields.required_positive("factor")?;
                let trained_positions = fields.required_positive("original_max_position_embeddings")?;
                Ok(Self::Llama3 { factor, low_turns, high_turns, trained_positions })
            }
            Some(_) => Err(fields.unsupported(kind, "default, llama3")),
        }
    }

    fn apply(&self, frequency: f32) -> f32 {
        match *self {
            Self::None => frequency,
            Self::Llama3 { factor, low_turns, high_turns, trained_positions } => {
                let turns = trained_positions * frequency / TAU;
                let kept = ((turns - low_turns) / (high_turns - low_turns)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }
    }
}
