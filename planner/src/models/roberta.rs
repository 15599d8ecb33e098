//! RoBERTa: BERT, with positions that start after the padding token's id.

use super::bert;
use crate::family::{Family, module};
use crate::fields::{Fields, Parsed};
use crate::spec::{ModelSpec, ScoreHead};

pub const FAMILY: Family = Family {
    architectures: &["RobertaModel", "RobertaForSequenceClassification", "RobertaForMaskedLM"],
    model_type: "roberta",
    section: None,
    defaults: bert::defaults,
    read,
};

fn read(config: &Fields) -> Parsed<ModelSpec> {
    let dimensions = bert::dimensions(config, config.whole("pad_token_id", 0..=u32::MAX.into())?.unwrap_or(1) + 1)?;
    bert::model(config, "roberta.", dimensions, bert::layer(config)?, score_head(config)?)
}

pub fn score_head(config: &Fields) -> Parsed<Option<ScoreHead>> {
    bert::score_head(config, module!("classifier.dense"), module!("classifier.out_proj"))
}
