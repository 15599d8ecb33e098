//! The model families: a file each, named by its `model_type`. docs/models.md says how to add one.

pub mod eagle3;

use serde_json::Value;

use crate::family::Family;
use crate::fields::{Fields, Parsed};
use crate::nearest;

macro_rules! families {
    ($($file:ident,)*) => {
        $(mod $file;)*
        static FAMILIES: &[Family] = &[$($file::FAMILY),*];
    };
}

families! {
    llama,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
    phi3,
    gemma3_text,
    gemma3,
    gemma2,
    gemma4_text,
    gemma4,
    gemma4_unified_text,
    gemma4_unified,
    qwen3_next,
    qwen3_5_text,
    qwen3_5,
    qwen3_5_moe_text,
    qwen3_5_moe,
    qwen2_5_vl,
    qwen3_vl,
    qwen3_vl_moe,
    gpt_oss,
    ministral3,
    mistral3,
    glm4_moe,
    glm4_moe_lite,
    minimax_m2,
    deepseek_v3,
    kimi_k2,
    kimi_k25,
    nemotron_h,
    granite,
    olmo3,
    t5,
    bart,
    mbart,
    marian,
    m2m_100,
    blenderbot,
    blenderbot_small,
    bert,
    roberta,
    xlm_roberta,
    mpnet,
    modernbert,
}

/// Goes by `architectures`, since a classifier has the same `model_type` as the model that it was made from.
pub fn family_of(config: &Fields) -> Parsed<&'static Family> {
    let model_type = config.text("model_type")?;
    let refuse = |field, name: fn(&Family) -> &'static str| {
        let mut names = Vec::from_iter(FAMILIES.iter().map(name));
        names.dedup();
        // The list comes last, since a status has no room for all of it.
        let (needs, names) = (nearest::needs(config), names.join(", "));
        config.unsupported(field, format!("the families at the end; {needs}. Families: {names}"))
    };
    let Some(names) = config.list("architectures", "names", Value::as_str)? else {
        let model_type = model_type.ok_or_else(|| config.missing("architectures"))?;
        let family = FAMILIES.iter().find(|family| family.model_type == model_type);
        return family.ok_or_else(|| refuse("model_type", |family| family.model_type));
    };
    let mut named = FAMILIES.iter().filter(|family| family.architectures.iter().any(|own| names.contains(own)));
    let first = named.clone().next().ok_or_else(|| refuse("architectures", |family| family.architectures[0]))?;
    let family = named.find(|family| model_type.is_none_or(|stated| stated == family.model_type));
    family.ok_or_else(|| config.unsupported("model_type", first.model_type))
}
