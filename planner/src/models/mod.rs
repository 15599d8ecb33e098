//! The model families: a file each, named by its `model_type`. docs/models.md says how to add one.

use serde_json::Value;

use crate::family::Family;
use crate::fields::{Fields, Parsed};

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
    let all = |name: fn(&Family) -> &'static str| FAMILIES.iter().map(name).collect::<Vec<_>>().join(", ");
    let model_type = config.text("model_type")?;
    let Some(names) = config.list("architectures", "names", Value::as_str)? else {
        let model_type = model_type.ok_or_else(|| config.missing("architectures"))?;
        let family = FAMILIES.iter().find(|family| family.model_type == model_type);
        return family.ok_or_else(|| config.unsupported("model_type", all(|family| family.model_type)));
    };
    match FAMILIES.iter().find(|family| family.architectures.iter().any(|own| names.contains(own))) {
        None => Err(config.unsupported("architectures", all(|family| family.architectures[0]))),
        Some(family) if model_type.is_none_or(|stated| stated == family.model_type) => Ok(family),
        Some(family) => Err(config.unsupported("model_type", family.model_type)),
    }
}
