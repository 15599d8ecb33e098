//! The old names of renamed public items.

use crate::{ConfigError, ModelConfig};

impl ModelConfig {
    #[deprecated(note = "renamed to `prune_json`")]
    pub fn essentials(json: &str) -> Result<String, ConfigError> {
        Self::prune_json(json)
    }
}
