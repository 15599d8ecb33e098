//! Gemma 4 12B: a dense Gemma 4 under another name, with other defaults.

use super::gemma4_text;
use crate::family::Family;

pub const FAMILY: Family = Family {
    architectures: &["Gemma4UnifiedForCausalLM"],
    model_type: "gemma4_unified_text",
    defaults: || {
        let mut defaults = (gemma4_text::FAMILY.defaults)();
        defaults["max_position_embeddings"] = 262_144.into();
        defaults["sliding_window"] = 1024.into();
        defaults["hidden_size_per_layer_input"] = 0.into();
        defaults
    },
    ..gemma4_text::FAMILY
};
