//! The `InferenceModel` resource: what a user asks for, and what the operator reports.
//!
//! Doc comments on fields are the text of `kubectl explain`.

mod definition;
mod spec;
mod status;

pub use definition::definition;
pub use spec::{
    Batch, Device, Gpu, HuggingFace, InferenceModel, InferenceModelSpec, ModelSource, PodSettings, Resources, SecretKey,
};
pub use status::{InferenceModelStatus, Plan, RankMemory};
