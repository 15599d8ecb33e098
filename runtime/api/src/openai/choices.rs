//! The parameters that ask for several choices, by sampling or by a beam search.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::body::Count;
use crate::error::ApiError;
use crate::generation_config::{BeamFields, EncoderDecoderFields};
use crate::limits;
use crate::request::{ModelInfo, SamplingOptions};
use crate::sampling::SamplingFields;

#[derive(Deserialize, JsonSchema)]
#[schemars(inline)]
pub struct ChoiceFields {
    n: Option<Count<1, { limits::CHOICES }>>,
    /// Samples to draw, of which the likeliest `n` are returned.
    best_of: Option<Count<1, { limits::CHOICES }>>,
    /// With `best_of` beams, or else `n`, as in vLLM.
    use_beam_search: Option<bool>,
}

pub struct Choices {
    pub n: usize,
    pub best_of: usize,
}

impl ChoiceFields {
    pub fn check(
        self,
        mut beams: BeamFields,
        fields: EncoderDecoderFields,
        sampling: SamplingFields,
        model: &ModelInfo,
    ) -> Result<(Choices, SamplingOptions), ApiError> {
        let n = self.n.map_or(1, |n| n.0);
        let best_of = self.best_of.map_or(n, |count| count.0);
        if best_of < n {
            return Err(ApiError::invalid("best_of", format!("must be at least {n}, not {best_of}")));
        }
        beams.is_search = self.use_beam_search == Some(true);
        if beams.is_search && best_of > 1 && beams.num_beams.is_none_or(|count| count.0 == 1) {
            if best_of > limits::BEAMS {
                return Err(ApiError::invalid("use_beam_search", format!("may have up to {} beams", limits::BEAMS)));
            }
            beams.num_beams = Some(Count(best_of));
        } else if self.use_beam_search == Some(false) {
            beams.num_beams = beams.num_beams.or(Some(Count(1)));
        }
        let decoding = sampling.decoding(beams, fields, best_of > n, model)?;
        if decoding.beams.is_some_and(|beams| beams.width < n) {
            return Err(ApiError::invalid("num_beams", format!("must be at least `n`, which is {n}")));
        }
        let choices = Choices { n, best_of: if decoding.beams.is_some() { n } else { best_of } };
        Ok((choices, sampling.check_with(decoding, model)?))
    }
}
