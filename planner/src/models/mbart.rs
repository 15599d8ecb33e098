//! mBART: BART, but pre-LN.

use super::bart::{self, Variant};
use crate::family::Family;

pub const FAMILY: Family = Family {
    architectures: &["MBartForConditionalGeneration"],
    model_type: "mbart",
    read: |config| {
        bart::model(
            config,
            Variant { positions: bart::learned(), first_position: 2, is_pre_ln: true, has_embedding_norm: true },
        )
    },
    ..bart::FAMILY
};
