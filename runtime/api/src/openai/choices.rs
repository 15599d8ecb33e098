//! The parameters that ask for several choices, by sampling or by a beam search.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use shardwright_engine::{BeamSearchParams, EarlyStopping, SamplingParams};

use crate::body::{Count, number};
use crate::error::ApiError;
use crate::limits;

number!(LengthPenalty, -5.0..=5.0);

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct ChoiceFields {
    n: Option<Count<1, { limits::CHOICES }>>,
    /// Samples to draw, of which the likeliest `n` are returned.
    best_of: Option<Count<1, { limits::CHOICES }>>,
    /// With `best_of` beams, or else `n`, as in vLLM.
    use_beam_search: Option<bool>,
    /// Asks for a beam search, as in transformers.
    num_beams: Option<Count<1, { limits::BEAMS }>>,
    length_penalty: Option<LengthPenalty>,
    #[schemars(extend("enum" = [true, false, "never", null]))]
    early_stopping: Option<Value>,
}

pub struct Choices {
    pub n: usize,
    pub best_of: usize,
    pub beams: Option<BeamSearchParams>,
}

impl ChoiceFields {
    pub fn check(self) -> Result<Choices, ApiError> {
        let n = self.n.map_or(1, |n| n.0);
        let best_of = self.best_of.map_or(n, |count| count.0);
        if best_of < n {
            return Err(ApiError::invalid("best_of", format!("must be at least {n}, not {best_of}")));
        }
        let length_penalty = self.length_penalty.map_or(1.0, |penalty| penalty.0);
        let stopping = match self.early_stopping {
            None | Some(Value::Bool(false)) => EarlyStopping::IfUnlikelyToImprove,
            Some(Value::Bool(true)) => EarlyStopping::AtOnce,
            Some(never) if never == "never" => EarlyStopping::IfUnableToImprove,
            Some(_) => return Err(ApiError::invalid("early_stopping", r#"must be true, false or "never""#)),
        };
        let width = self.num_beams.map(|count| count.0).filter(|count| *count > 1);
        let beams = match width.or((self.use_beam_search == Some(true)).then_some(best_of)) {
            Some(width) if width < n => {
                Err(ApiError::invalid("num_beams", format!("must be at least `n`, which is {n}")))
            }
            Some(width) if width > limits::BEAMS => {
                Err(ApiError::invalid("use_beam_search", format!("may have up to {} beams", limits::BEAMS)))
            }
            Some(width) => Ok(Some(BeamSearchParams { width, length_penalty, stopping })),
            None if length_penalty != 1.0 => Err(ApiError::invalid("length_penalty", "needs a beam search")),
            None => Ok(None),
        }?;
        Ok(Choices { n, best_of: if beams.is_some() { n } else { best_of }, beams })
    }
}

/// Turns sampling into a search.
pub fn search(params: &mut SamplingParams, beams: BeamSearchParams) -> Result<(), ApiError> {
    let SamplingParams { sampling, penalties, .. } = params;
    let in_use = [
        ("temperature", sampling.temperature != 0.0 && sampling.temperature != 1.0),
        ("top_p", sampling.top_p != 1.0),
        ("top_k", sampling.top_k != 0),
        ("min_p", sampling.min_p != 0.0),
        ("repetition_penalty", penalties.repetition != 1.0),
        ("presence_penalty", penalties.presence != 0.0),
        ("frequency_penalty", penalties.frequency != 0.0),
    ];
    if let Some((name, _)) = in_use.into_iter().find(|(_, is_used)| *is_used) {
        return Err(ApiError::invalid(name, "is not supported in a beam search"));
    }
    // A single beam is a greedy search.
    (params.sampling.temperature, params.beams) = (0.0, Some(beams).filter(|beams| beams.width > 1));
    Ok(())
}
