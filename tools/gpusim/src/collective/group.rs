//! What the ranks of an NCCL communicator share within one process.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::bootstrap::{Peer, UniqueId};
use super::links::Links;
use super::operation::{Collective, Kind};
use super::socket::{self, Secret};
use crate::machine::Gpu;
use crate::status::{Error, Result, Status, require};

static GROUPS: Mutex<BTreeMap<Secret, Arc<Group>>> = Mutex::new(BTreeMap::new());

/// A collective that waits in a rank's stream.
pub trait Queued: Send + Sync {
    /// Runs the stream through the collective, on this thread.
    fn run(&self);

    /// The same without waiting, for another rank: the stream's own thread may be idle, or waiting for that rank.
    fn run_in_background(&self) -> Result;
}

pub struct Group {
    pub ranks: usize,
    /// In rank order.
    pub peers: Vec<Peer>,
    state: Mutex<State>,
    changed: Condvar,
}

/// One rank of a group.
#[derive(Clone)]
pub struct Member {
    pub group: Arc<Group>,
    pub rank: usize,
    pub links: Arc<Links>,
}

#[derive(Default)]
struct State {
    /// Those of the ranks in this process.
    links: Vec<Arc<Links>>,
    left: Vec<usize>,
    /// Each rank that waits for the next collective.
    contributions: Vec<Contribution>,
    rounds: u64,
    /// By rank, how many collectives it has queued.
    enqueued: BTreeMap<usize, u64>,
    /// By round and rank, where the unfinished collectives lie in their streams.
    queued: BTreeMap<(u64, usize), (Collective, Arc<dyn Queued>)>,
    /// By rank, peer and direction.
    transfers: BTreeMap<(usize, Kind), Transfers>,
    /// The result of the last round. It cannot be replaced before every rank has taken it and contributed again.
    result: Option<Result<Arc<[u8]>>>,
    /// Why no further round can finish.
    failure: Option<Error>,
}

/// How many sends or receives a rank has queued, and the last of them.
struct Transfers {
    count: u64,
    last: Collective,
    queued: Arc<dyn Queued>,
}

struct Contribution {
    rank: usize,
    collective: Collective,
    input: Vec<u8>,
}

impl Group {
    /// The index of each rank's GPU in its own process, in rank order.
    pub fn gpus(&self) -> Vec<usize> {
        self.peers.iter().map(|peer| peer.gpu).collect()
    }

    /// Fails the collectives of every rank in this process, which would otherwise wait for ever.
    pub fn fail(&self, error: &Error) {
        let mut state = self.state.lock();
        state.failure.get_or_insert_with(|| error.clone());
        state.links.iter().for_each(|links| links.close(error));
        self.changed.notify_all();
    }
}

impl Member {
    /// Waits for all ranks, in whichever processes they are.
    pub fn join(id: UniqueId, ranks: usize, rank: usize, gpu: &Gpu) -> Result<Self> {
        let (listener, address) = socket::listen()?;
        let peers = id.meet(Peer::new(rank, ranks, gpu, address))?;
        let links = Arc::new(Links::new(rank, id.secret(), listener, peers.iter().map(|peer| peer.address).collect())?);
        let new = || Arc::new(Group { ranks, peers, state: Mutex::default(), changed: Condvar::new() });
        let group = GROUPS.lock().entry(id.secret()).or_insert_with(new).clone();
        let mut state = group.state.lock();
        state.failure.iter().for_each(|error| links.close(error));
        state.links.push(links.clone());
        drop(state);
        Ok(Self { group, rank, links })
    }

    /// Whether its collectives wait for other ranks.
    pub fn can_block(&self) -> bool {
        self.group.ranks > 1 && !self.group.state.lock().left.contains(&self.rank)
    }

    /// The GPU of a peer in this process that has queued a collective which this rank has not, and that collective.
    pub fn peer_ahead(&self) -> Option<(usize, Collective)> {
        let state = self.group.state.lock();
        let next = state.enqueued.get(&self.rank).copied().unwrap_or(0);
        let collectives = state.queued.range((next, 0)..).map(|(&(_, peer), &(collective, _))| (peer, collective));
        let transfers = state.transfers.iter().filter_map(|(&(peer, kind), &Transfers { count, last, .. })| {
            let matching = match kind {
                Kind::Send(to) if to == self.rank => Kind::Receive(peer),
                Kind::Receive(from) if from == self.rank => Kind::Send(peer),
                _ => return None,
            };
            (count > state.transfers.get(&(self.rank, matching)).map_or(0, |own| own.count)).then_some((peer, last))
        });
        let is_live = |rank| !state.left.contains(&rank);
        let (peer, collective) = collectives.chain(transfers).find(|&(peer, _)| is_live(peer) && is_live(self.rank))?;
        Some((self.group.peers[peer].gpu, collective))
    }

    /// Notes that this rank has queued a collective, and starts its stream if another rank may already wait for it.
    pub fn enqueue(&self, collective: Collective, queued: Arc<dyn Queued>) -> Result {
        let mut state = self.group.state.lock();
        if let Kind::Send(_) | Kind::Receive(_) = collective.kind {
            let key = (self.rank, collective.kind);
            let count = state.transfers.get(&key).map_or(0, |earlier| earlier.count);
            state.transfers.insert(key, Transfers { count: count + 1, last: collective, queued: queued.clone() });
            // A peer in another process cannot start this stream.
            return queued.run_in_background();
        }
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
        let (Group { ranks, state, changed, .. }, rank) = (&*self.group, self.rank);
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
        let transfers = state.transfers.iter().filter(|((rank, _), _)| *rank == self.rank);
        let all = Vec::from_iter(transfers.map(|(_, transfers)| transfers.queued.clone()).chain(last));
        drop(state);
        all.iter().for_each(|queued| queued.run());
    }

    /// Ends this rank's wait, and fails its later collectives. As in NCCL, the others are not told.
    pub fn leave(&self) {
        self.group.state.lock().left.push(self.rank);
        self.links.close(&Status::LaunchFailed.because(format_args!("the communicator of rank {} is gone", self.rank)));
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
