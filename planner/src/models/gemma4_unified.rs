//! Gemma 4 12B with its embedders of images and sound. Only the text model is served.

use super::{gemma4, gemma4_unified_text};
use crate::family::Family;

pub const FAMILY: Family = Family {
    architectures: &["Gemma4UnifiedForConditionalGeneration"],
    model_type: "gemma4_unified",
    defaults: gemma4_unified_text::FAMILY.defaults,
    ..gemma4::FAMILY
};
