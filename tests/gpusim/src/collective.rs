//! Where the ranks of an NCCL communicator meet.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use crate::queue::Mark;
use crate::status::{Result, Status, require};

pub struct Group {
    ranks: usize,
    state: Mutex<State>,
    changed: Condvar,
}

/// One rank of a group.
#[derive(Clone)]
pub struct Member {
    pub group: Arc<Group>,
    pub rank: usize,
}

#[derive(Default)]
struct State {
    /// The rank and the GPU of each member, in order of arrival.
    members: Vec<(usize, usize)>,
    left: Vec<usize>,
    /// Each rank that waits for the next sum, and its values.
    offers: Vec<(usize, Vec<f32>)>,
    rounds: u64,
    /// By rank, how many sums it has queued.
    announced: BTreeMap<usize, u64>,
    /// By round and rank, where the unfinished sums lie in their streams.
    queued: BTreeMap<(u64, usize), Mark>,
    /// The result of the last round. It cannot be replaced before every rank has taken it and offered again.
    sum: Option<Arc<[f32]>>,
}

impl Group {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, state: Mutex::default(), changed: Condvar::new() }
    }

    /// Waits for all ranks. If two of them clash, every rank fails.
    pub fn join(&self, ranks: usize, rank: usize, gpu: usize) -> Result {
        require!(ranks == self.ranks, InvalidValue, "this rank counts {ranks} ranks, and another {}", self.ranks);
        let mut state = self.state.lock();
        require!(state.members.len() < ranks, NotPermitted, "the unique id was used before");
        state.members.push((rank, gpu));
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |state| state.members.len() < ranks);
        for (position, &(rank, gpu)) in state.members.iter().enumerate() {
            for &(other_rank, other_gpu) in &state.members[..position] {
                require!(rank != other_rank, NotPermitted, "rank {rank} joined twice");
                require!(gpu != other_gpu, NotPermitted, "ranks {other_rank} and {rank} are both on GPU {gpu}");
            }
        }
        Ok(())
    }
}

impl Member {
    /// Notes that this rank has queued a sum, and starts its stream if another rank already waits for it.
    pub fn announce(&self, mark: Mark) -> Result {
        let mut state = self.group.state.lock();
        let count = state.announced.entry(self.rank).or_default();
        let round = std::mem::replace(count, *count + 1);
        if round == state.rounds && !state.offers.is_empty() {
            mark.hasten()?;
        }
        if round >= state.rounds {
            state.queued.insert((round, self.rank), mark);
        }
        Ok(())
    }

    /// Waits for every rank's values and adds them in rank order.
    pub fn sum(&self, values: Vec<f32>) -> Result<Arc<[f32]>> {
        let (Group { ranks, state, changed }, rank) = (&*self.group, self.rank);
        let mut state = state.lock();
        require!(!state.left.contains(&rank), LaunchFailed, "the communicator of rank {rank} is gone");
        let round = state.rounds;
        state.offers.push((rank, values));
        if state.offers.len() == *ranks {
            state.sum = add(std::mem::take(&mut state.offers));
            state.rounds += 1;
            state.queued = state.queued.split_off(&(round + 1, 0));
            changed.notify_all();
        }
        state.queued.range(..(round + 1, 0)).try_for_each(|(_, mark)| mark.hasten())?;
        changed.wait_while(&mut state, |state| state.rounds == round && !state.left.contains(&rank));
        require!(state.rounds != round, LaunchFailed, "rank {rank} was aborted while it waited for the others");
        let sum = state.sum.clone();
        sum.ok_or_else(|| Status::LaunchFailed.because("the ranks of an all-reduce disagree on its count"))
    }

    /// Runs this rank's stream through the sums that it has queued.
    pub fn flush(&self) {
        let state = self.group.state.lock();
        let last = state.queued.iter().rfind(|((_, rank), _)| *rank == self.rank).map(|(_, mark)| mark.clone());
        drop(state);
        last.iter().for_each(Mark::reach);
    }

    /// Ends this rank's wait, and fails its later sums. As in NCCL, the others are not told.
    pub fn leave(&self) {
        self.group.state.lock().left.push(self.rank);
        self.group.changed.notify_all();
    }
}

fn add(mut offers: Vec<(usize, Vec<f32>)>) -> Option<Arc<[f32]>> {
    offers.sort_by_key(|(rank, _)| *rank);
    let mut terms = offers.into_iter().map(|(_, values)| values);
    let mut sum = terms.next()?;
    for term in terms {
        if term.len() != sum.len() {
            return None;
        }
        sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
    }
    Some(sum.into())
}
