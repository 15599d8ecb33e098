//! The items that commit 1955872 released. The other programs use only those of 25f268e.

use std::fmt::Debug;

use serde_json::json;
use shardwright_crds::InferenceModelStatus;
use shardwright_planner::{Activations, Scheme};

use super::llama_with;

#[test]
fn a_program_reads_how_activations_are_quantised() {
    implements!([Activations]: Copy + Debug + Eq + Send + Sync);
    has_fields!(Scheme { per_channel: bool, activations: Activations });
    let fp8 = json!({"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}});
    let activations = llama_with(fp8).scheme.unwrap().activations;
    assert_eq!(activations, Activations::Static);
    let others = [
        Activations::Unquantized,
        Activations::PerTensor,
        Activations::PerToken,
        Activations::PerGroup,
        Activations::Unknown,
    ];
    assert!(!others.contains(&activations));
}

#[test]
fn a_program_reads_the_collective_mode() {
    has_fields!(InferenceModelStatus { collective_mode: Option<String> });
    let status: InferenceModelStatus = serde_json::from_value(json!({"collectiveMode": "nccl"})).unwrap();
    assert_eq!(status.collective_mode.unwrap(), "nccl");
}
