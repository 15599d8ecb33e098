//! MPNet: RoBERTa with T5's relative position bias, and without token types.

use serde_json::json;

use super::{bert, roberta};
use crate::family::{Family, module};
use crate::fields::{Fields, Parsed};
use crate::parameter::{Axis, Parameter, Storage};
use crate::positions::RelativeBias;
use crate::spec::{Dimensions, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["MPNetModel", "MPNetForSequenceClassification", "MPNetForMaskedLM"],
    model_type: "mpnet",
    section: None,
    defaults: bert::defaults,
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    // Transformers uses these numbers whatever the config says.
    config.refuse_unless("relative_attention_num_buckets", json!(32))?;
    let dimensions = Dimensions { token_types: 0, buckets: 32, ..bert::dimensions(config, 2)? };
    let projections = [
        module!("attention.attn.q"),
        module!("attention.attn.k"),
        module!("attention.attn.v"),
        module!("attention.attn.o"),
    ];
    let layer = bert::layer_with(config, projections, module!("attention.LayerNorm"))?;
    let mut model = bert::model(config, "mpnet.", dimensions, layer, roberta::score_head(config)?)?;
    let weights = Parameter::matrix("encoder.relative_attention_bias.weight", &[Axis::Bucket], Axis::PerHead(1))
        .stored_as(Storage::Flat);
    model.stacks[0].position_bias = Some(RelativeBias { weights, max_distance: 128 });
    Ok(model)
}
