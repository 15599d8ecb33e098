//! Converts between the CRD's methods of speculative decoding and the planner's.

use shardwright_crds::{self as crds, Plan};
use shardwright_planner::{SpeculativeConfig, SpeculativeMethod};

pub fn to_planner(method: crds::SpeculativeMethod) -> SpeculativeMethod {
    match method {
        crds::SpeculativeMethod::Ngram => SpeculativeMethod::Ngram,
        crds::SpeculativeMethod::Draft => SpeculativeMethod::Draft,
        crds::SpeculativeMethod::Mtp => SpeculativeMethod::Mtp,
        crds::SpeculativeMethod::Eagle3 => SpeculativeMethod::Eagle3,
    }
}

pub fn config(plan: &Plan) -> Option<SpeculativeConfig> {
    let planned = plan.speculation.as_ref()?;
    Some(SpeculativeConfig::new(to_planner(planned.method), planned.num_speculative_tokens))
}
