//! NCCL's collectives, sends and receives: what each computes, and how the ranks meet to compute it.

mod bootstrap;
mod group;
mod links;
mod operation;
mod socket;

pub use bootstrap::UniqueId;
pub use group::{Member, Queued};
pub use operation::{Collective, Datatype, Kind};
