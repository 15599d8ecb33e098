//! Where the ranks of an NCCL communicator meet.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use crate::status::{Result, Status, require};

pub struct Group {
    ranks: usize,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The rank and the GPU of each member, in order of arrival.
    members: Vec<(usize, usize)>,
    aborted: Vec<usize>,
    /// Each rank that waits for the next sum, and its values.
    offers: Vec<(usize, Vec<f32>)>,
    rounds: u64,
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

    /// Waits for every rank's values and adds them in rank order.
    pub fn sum(&self, rank: usize, values: Vec<f32>) -> Result<Arc<[f32]>> {
        let mut state = self.state.lock();
        let round = state.rounds;
        state.offers.push((rank, values));
        if state.offers.len() == self.ranks {
            state.sum = add(std::mem::take(&mut state.offers));
            state.rounds += 1;
            self.changed.notify_all();
        }
        self.changed.wait_while(&mut state, |state| state.rounds == round && !state.aborted.contains(&rank));
        require!(state.rounds != round, LaunchFailed, "rank {rank} was aborted while it waited for the others");
        state
            .sum
            .clone()
            .ok_or_else(|| Status::LaunchFailed.because("the ranks of an all-reduce disagree on its count"))
    }

    /// Ends this rank's wait. As in NCCL, the others are not told.
    pub fn abort(&self, rank: usize) {
        self.state.lock().aborted.push(rank);
        self.changed.notify_all();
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
