//! XLM-RoBERTa: RoBERTa under another name.

use super::roberta;
use crate::family::Family;

pub const FAMILY: Family = Family {
    architectures: &["XLMRobertaModel", "XLMRobertaForSequenceClassification", "XLMRobertaForMaskedLM"],
    model_type: "xlm-roberta",
    ..roberta::FAMILY
};
