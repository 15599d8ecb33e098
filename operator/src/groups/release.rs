//! When a group of which only some members have a node gives those nodes up, and when it tries again.
//!
//! The scheduler places pods one by one, so two groups can each get half of what both need. Of the groups that wait
//! for one kind of GPU, the oldest keeps what it has. The others let go soon, and stay away until they fit whole, so
//! whatever comes free goes to the oldest. That one lets go too in the end, since it may wait for what will not come.

use std::time::Duration;

use super::{Group, GroupSet};
use crate::index::Index;
use crate::pods::ModelPod;

/// Longer than the scheduler's backoff of up to 10 s, so that every waiting pod has been tried again.
pub const SHORT: Duration = Duration::from_secs(15);
/// For the younger groups to let go, and for their pods to end.
const MEDIUM: Duration = Duration::from_secs(60);
/// For an autoscaler to add the remaining nodes.
const LONG: Duration = Duration::from_secs(300);

/// What a group that waits for nodes can expect.
pub struct Outlook {
    /// See [`is_behind`].
    pub is_behind: bool,
    /// The cluster may have an autoscaler, and the quotas would let the group use its nodes.
    pub may_get_nodes: bool,
    /// Whether the free GPUs and the quotas hold all of it. `None` on the CPU, where the room is not known.
    pub fits: Option<bool>,
}

impl Outlook {
    /// How long it may stay partly scheduled.
    pub fn patience(&self) -> Duration {
        match (self.is_behind, self.may_get_nodes) {
            (true, _) => SHORT,
            (false, false) => MEDIUM,
            (false, true) => LONG,
        }
    }

    /// How long it stays without pods once it is released. It does not wait for ever to fit, because only a pending
    /// pod can preempt another, or make an autoscaler add a node.
    pub fn pause(&self) -> Duration {
        match self.fits {
            Some(true) => SHORT,
            _ if !self.is_behind && (self.may_get_nodes || self.fits.is_none()) => MEDIUM,
            _ => LONG,
        }
    }
}

/// Whether an older group, of any model, has some nodes of the same kind and waits for more. One that has none is in
/// nobody's way, and may never be scheduled. Both indexes are by model.
pub fn is_behind(set: &GroupSet, sets: &Index<GroupSet>, pods: &Index<ModelPod>) -> bool {
    sets.entries().any(|(model, other)| {
        // Creation times are in whole seconds.
        let is_older = (other.created, &other.uid) < (set.created, &set.uid);
        is_older && other.pool == set.pool && Group::of(other, pods.group(model)).is_partly_scheduled()
    })
}
