use crate::MAX_EXPERTS;
use crate::fields::{ConfigError, Fields};

/// Keeps the choices of the largest step countable in 32 bits.
const MAX_CHOSEN: u64 = 256;
/// A mixture of experts in place of every layer's MLP.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Experts {
    pub count: u64,
    /// How many each token goes through.
    pub chosen: u64,
    /// The shares of the chosen are scaled to add up to one.
    pub renormalises: bool,
}

impl Experts {
    pub(crate) fn read(config: &Fields) -> Result<Self, ConfigError> {
        let count = config.required_count(config.either("num_local_experts", "num_experts"), MAX_EXPERTS)?;
        let chosen = config.required_count("num_experts_per_tok", count.min(MAX_CHOSEN))?;
        Ok(Self { count, chosen, renormalises: config.flag("norm_topk_prob")?.unwrap_or(false) })
    }
}
