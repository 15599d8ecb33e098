//! Granite: Llama with multipliers of its own for the embeddings, the scores, each sublayer's output and the logits.

use super::llama;
use crate::family::{self, Family};
use crate::fields::{Fields, Parsed};
use crate::rope::RopeFields;
use crate::spec::{Attention, Ffn, Layers, LmHead, ModelSpec};

pub const FAMILY: Family = Family {
    architectures: &["GraniteForCausalLM"],
    model_type: "granite",
    section: None,
    defaults: llama::FAMILY.defaults,
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let multiplier = |field| config.positive(field).map(|stated| stated.unwrap_or(1.0));
    let dimensions = family::dimensions(config)?;
    let attention = Attention {
        scale: multiplier("attention_multiplier")?,
        ..llama::attention(config, dimensions, RopeFields::usual(config)?.read(dimensions.head_dim)?)?
    };
    let layer = llama::layer(config, attention, Ffn::Dense(llama::mlp(config, "hidden_act")?))?;
    let mut model = llama::model(config, dimensions, Layers::repeat(layer, dimensions.layers))?;
    model.stacks[0].residual_multiplier = config.positive("residual_multiplier")?;
    let lm_head = LmHead { input_scale: multiplier("logits_scaling")?.recip(), ..llama::lm_head() };
    Ok(ModelSpec { embedding_scale: multiplier("embedding_multiplier")?, lm_head: Some(lm_head), ..model })
}
