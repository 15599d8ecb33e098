//! Where each tensor lies in a rank's arena, and the ops that run over them.
//!
//! These types pass data between Shardwright's own crates. They may change in any release.

mod constants;
mod draft;
mod forward;
mod kv_cache;
mod lora;
mod partition;
mod rank;
mod shard;
mod sizing;
mod slices;
mod stage;
mod tensor_names;
mod weights;
mod workspace;

pub use crate::format::Format;
pub use crate::module_names::our_name;
pub use crate::pooler::Pooling;
pub use crate::spec::StackedExperts;
pub use draft::Origin;
pub use forward::{Action, Instruction, Pass, Role};
pub(crate) use kv_cache::Retention;
pub use kv_cache::{KvCacheGroup, KvCacheSpec};
pub use lora::{LoraSlice, LoraSlots};
pub(crate) use partition::partition;
pub(crate) use rank::StepLimits;
pub use rank::{BatchShape, Inputs, IntermediateTensors, RankLayout};
pub(crate) use shard::ExpertPlacement;
pub use shard::Shard;
pub use slices::{Matrix, TensorSlice};
pub use stage::Stage;
pub use weights::Weights;
pub use workspace::{Buffer, Workspace};
