//! NCCL's collectives: what each computes, and how the ranks meet to compute it.

mod group;
mod operation;

pub use group::{Group, Member, Queued};
pub use operation::{Collective, Datatype, Kind};
