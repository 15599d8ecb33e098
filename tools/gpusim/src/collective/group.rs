//! Where the ranks of an NCCL communicator meet.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::Collective;
use crate::machine::Gpu;
use crate::status::{Error, Result, Status, require};

/// A collective that waits in a rank's stream.
pub trait Queued: Send + Sync {
    /// Runs the stream through the collective, on this thread.
    fn run(&self);

    /// The same without waiting, for another rank: the stream's own thread may be idle, or waiting for that rank.
    fn run_in_background(&self) -> Result;
}

pub struct Group {
    pub ranks: usize,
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
    members: Vec<(usize, &'static Gpu)>,
    left: Vec<usize>,
    /// Each rank that waits for the next collective.
    contributions: Vec<Contribution>,
    rounds: u64,
    /// By rank, how many collectives it has queued.
    enqueued: BTreeMap<usize, u64>,
    /// By round and rank, where the unfinished collectives lie in their streams.
    queued: BTreeMap<(u64, usize), (Collective, Arc<dyn Queued>)>,
    /// The result of the last round. It cannot be replaced before every rank has taken it and contributed again.
    result: Option<Result<Arc<[u8]>>>,
    /// Why no further round can finish.
    failure: Option<Error>,
}

struct Contribution {
    rank: usize,
    collective: Collective,
    input: Vec<u8>,
}

impl Group {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, state: Mutex::default(), changed: Condvar::new() }
    }

    /// Waits for all ranks, and gives their GPUs. If two of them clash, every rank fails.
    pub fn join(&self, ranks: usize, rank: usize, gpu: &'static Gpu) -> Result<Vec<&'static Gpu>> {
        require!(ranks == self.ranks, InvalidValue, "this rank counts {ranks} ranks, and another {}", self.ranks);
        let mut state = self.state.lock();
        require!(state.members.len() < ranks, NotPermitted, "the unique id was used before");
        state.members.push((rank, gpu));
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |state| state.members.len() < ranks);
        for (position, &(rank, gpu)) in state.members.iter().enumerate() {
            for &(other_rank, other_gpu) in &state.members[..position] {
                require!(rank != other_rank, NotPermitted, "rank {rank} joined twice");
                let gpu = gpu.index;
                require!(gpu != other_gpu.index, NotPermitted, "ranks {other_rank} and {rank} are both on GPU {gpu}");
            }
        }
        Ok(state.members.iter().map(|&(_, gpu)| gpu).collect())
    }

    /// The index of each rank's GPU, in rank order.
    pub fn gpus(&self) -> Vec<usize> {
        let by_rank: BTreeMap<_, _> = self.state.lock().members.iter().map(|&(rank, gpu)| (rank, gpu.index)).collect();
        by_rank.into_values().collect()
    }

    /// Fails the collectives of every rank, which would otherwise wait for ever.
    pub fn fail(&self, error: &Error) {
        self.state.lock().failure.get_or_insert_with(|| error.clone());
        self.changed.notify_all();
    }
}

impl Member {
    /// Whether its collectives wait for other ranks.
    pub fn can_block(&self) -> bool {
        self.group.ranks > 1 && !self.group.state.lock().left.contains(&self.rank)
    }

    /// The GPU of a peer that has queued a collective which this rank has not, and that collective.
    pub fn peer_ahead(&self) -> Option<(usize, Collective)> {
        let state = self.group.state.lock();
        let next = state.enqueued.get(&self.rank).copied().unwrap_or(0);
        let is_live = |rank| !state.left.contains(&rank);
        let mut ahead = state.queued.range((next, 0)..);
        let (&(_, peer), &(collective, _)) = ahead.find(|&(&(_, peer), _)| is_live(peer) && is_live(self.rank))?;
        state.members.iter().find(|(rank, _)| *rank == peer).map(|(_, gpu)| (gpu.index, collective))
    }

    /// Notes that this rank has queued a collective, and starts its stream if another rank already waits for it.
    pub fn enqueue(&self, collective: Collective, queued: Arc<dyn Queued>) -> Result {
        let mut state = self.group.state.lock();
        let count = state.enqueued.entry(self.rank).or_default();
        let round = std::mem::replace(count, *count + 1);
        if round == state.rounds && !state.contributions.is_empty() {
            queued.run_in_background()?;
        }
        if round >= state.rounds {
            state.queued.insert((round, self.rank), (collective, queued));
        }
        Ok(())
    }

    /// Waits for every rank's input, and gives the collective's output.
    pub fn exchange(&self, collective: Collective, input: Vec<u8>) -> Result<Arc<[u8]>> {
        let (Group { ranks, state, changed }, rank) = (&*self.group, self.rank);
        let mut state = state.lock();
        require!(!state.left.contains(&rank), LaunchFailed, "the communicator of rank {rank} is gone");
        let round = state.rounds;
        state.contributions.push(Contribution { rank, collective, input });
        if state.contributions.len() == *ranks {
            state.result = Some(combine(collective, std::mem::take(&mut state.contributions)));
            state.rounds += 1;
            state.queued = state.queued.split_off(&(round + 1, 0));
            changed.notify_all();
        }
        state.queued.range(..(round + 1, 0)).try_for_each(|(_, (_, queued))| queued.run_in_background())?;
        changed.wait_while(&mut state, |state| {
            state.rounds == round && !state.left.contains(&rank) && state.failure.is_none()
        });
        match (&state.result, &state.failure) {
            (Some(result), _) if state.rounds != round => result.clone(),
            (_, Some(failure)) => Err(failure.clone()),
            _ => {
                Err(Status::LaunchFailed
                    .because(format_args!("rank {rank} was aborted while it waited for the others")))
            }
        }
    }

    /// Runs this rank's stream through the collectives that it has queued.
    pub fn flush(&self) {
        let state = self.group.state.lock();
        let last =
            state.queued.iter().rfind(|((_, rank), _)| *rank == self.rank).map(|(_, (_, queued))| queued.clone());
        drop(state);
        last.iter().for_each(|queued| queued.run());
    }

    /// Ends this rank's wait, and fails its later collectives. As in NCCL, the others are not told.
    pub fn leave(&self) {
        self.group.state.lock().left.push(self.rank);
        self.group.changed.notify_all();
    }
}

fn combine(collective: Collective, mut contributions: Vec<Contribution>) -> Result<Arc<[u8]>> {
    contributions.sort_by_key(|contribution| contribution.rank);
    if contributions.iter().any(|contribution| contribution.collective != collective) {
        let calls: Vec<_> = contributions
            .iter()
            .map(|contribution| format!("rank {} calls {}", contribution.rank, contribution.collective))
            .collect();
        return Err(
            Status::LaunchFailed.because(format_args!("the ranks of a collective disagree: {}", calls.join(", ")))
        );
    }
    Ok(collective.combine(contributions.into_iter().map(|contribution| contribution.input)).into())
}
