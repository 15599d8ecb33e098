//! Kimi-K2: DeepSeek-V3 under another `model_type`.

use super::deepseek_v3;
use crate::family::Family;

pub const FAMILY: Family = Family { model_type: "kimi_k2", ..deepseek_v3::FAMILY };
