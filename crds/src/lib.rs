//! The `InferenceModel` resource: what a user asks for, and what the operator reports.
//!
//! Doc comments on fields are the text of `kubectl explain` and of the reference in the manual.

mod adapters;
mod chat;
mod definition;
mod group;
mod plan;
mod pod;
mod scaling;
mod source;
mod spec;
mod speculation;
mod status;
mod task;

pub use adapters::{Adapter, AdapterState, AdapterStatus, Lora};
pub use chat::{ChatTemplate, ConfigMapKey};
pub use definition::definition;
pub use group::{DesiredGroups, GroupSettings};
pub use plan::{GpuRequest, GpuShare, Measurement, Plan, RankMemory};
pub use pod::{PodSettings, Resources};
pub use scaling::{Gateway, Scaling};
pub use source::{Cache, HuggingFace, ModelSource, Oci, S3, SecretKey, SecretName, Volume};
pub use spec::{
    Batch, Device, Gpu, InferenceModel, InferenceModelSpec, KvCacheDtype, Quantization, REPLAN_ANNOTATION, Rollout,
};
pub use speculation::{PlannedSpeculation, Speculation, SpeculativeMethod};
pub use status::{Download, InferenceModelStatus, InspectedSource, Revision, Rollback};
pub use task::Task;
