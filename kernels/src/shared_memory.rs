//! The copy collective: ranks that are threads of one process exchange data through host memory.
//!
//! It serves CPU ranks, and GPUs where NCCL is missing or does not work.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use shardwright_ops::Region;

use crate::communicator::Communicator;
use crate::signal::Signal;
use crate::task_queue::TaskQueue;
use crate::{Device, Error, Op, Result, Sum, Tensor};

/// Up to this size, waiting for the other ranks costs more than copying. So an all-reduce is then a single all-gather.
const ONE_ROUND_BYTES: usize = 256 << 10;

type Mailbox = RwLock<Vec<u8>>;

/// One rank's end of a group of threads. Dropping it makes the others' waits fail, so that none hangs.
pub struct SharedMemoryCommunicator {
    rank: usize,
    rounds: Cell<usize>,
    group: Arc<Group>,
}

struct Group {
    /// Two sets of mailboxes, with one for each rank. Rounds alternate between the sets, so a rank can post while a
    /// slower one still reads the previous round.
    mailboxes: [Vec<Mailbox>; 2],
    /// On the CPU, a rank that waits runs the other ranks' tasks, which makes up for an uneven split.
    tasks: Vec<OnceLock<Arc<TaskQueue>>>,
    arrivals: AtomicUsize,
    broken: AtomicBool,
    changed: Signal,
}

impl SharedMemoryCommunicator {
    /// A communicator for each rank, in rank order.
    pub fn group(ranks: usize) -> Vec<Self> {
        let group = Arc::new(Group {
            mailboxes: std::array::from_fn(|_| (0..ranks).map(|_| Mailbox::default()).collect()),
            tasks: (0..ranks).map(|_| OnceLock::new()).collect(),
            arrivals: AtomicUsize::new(0),
            broken: AtomicBool::new(false),
            changed: Signal::default(),
        });
        (0..ranks).map(|rank| Self { rank, rounds: Cell::new(0), group: group.clone() }).collect()
    }

    /// Where every rank's values go, as `[ranks × rows, columns]`, if they are small enough to be gathered whole. The
    /// norm that reads them then does the sum.
    fn gathered_parts(&self, values: Tensor, exchange: Region) -> Option<Tensor> {
        let parts = Tensor::new(exchange, self.world_size() * values.rows, values.columns, values.element);
        parts.ok().filter(|_| self.world_size() > 1 && values.bytes() <= ONE_ROUND_BYTES)
    }

    /// Sends `part(rank)` to the other ranks, and writes each of theirs to its place on `device`.
    fn gather_parts(&self, device: &mut dyn Device, part: impl Fn(usize) -> Result<Tensor>) -> Result<()> {
        let mailboxes = self.post(device, part(self.rank)?)?.iter().enumerate();
        let mut others = mailboxes.filter(|(rank, _)| *rank != self.rank);
        others.try_for_each(|(rank, mailbox)| collect(device, mailbox, 0, part(rank)?))
    }

    /// Copies `source` into this rank's mailbox, and returns all the mailboxes once every rank has posted.
    fn post(&self, device: &mut dyn Device, source: Tensor) -> Result<&[Mailbox]> {
        self.rendezvous(|own| {
            own.resize(source.bytes(), 0);
            device.read(source.offset, own)
        })
    }

    /// Calls `fill` on this rank's mailbox, waits until every rank has done so, and returns all the mailboxes.
    fn rendezvous(&self, fill: impl FnOnce(&mut Vec<u8>) -> Result<()>) -> Result<&[Mailbox]> {
        let Group { mailboxes, tasks, arrivals, broken, changed } = &*self.group;
        let round = self.rounds.replace(self.rounds.get() + 1);
        let (mailboxes, complete) = (&mailboxes[round % 2], (round + 1) * self.world_size());
        fill(&mut mailboxes[self.rank].write().unwrap_or_else(PoisonError::into_inner))?;
        if arrivals.fetch_add(1, SeqCst) + 1 == complete {
            changed.notify();
        }
        let is_over = || arrivals.load(SeqCst) >= complete || broken.load(SeqCst);
        let tasks = || tasks.iter().filter_map(OnceLock::get);
        while !is_over() {
            tasks().for_each(|tasks| tasks.work());
            // New tasks end this wait only while it spins. Once the thread sleeps, only the end of the round wakes it.
            changed.wait_until(|| is_over() || tasks().any(|tasks| tasks.has_tasks()));
        }
        if arrivals.load(SeqCst) >= complete { Ok(mailboxes) } else { Err(Error::PeerStopped) }
    }
}

impl Communicator for SharedMemoryCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.group.mailboxes[0].len()
    }

    fn barrier(&self) -> Result<()> {
        self.rendezvous(|_| Ok(())).map(drop)
    }

    fn all_reduce(&self, device: &mut dyn Device, values: Tensor, exchange: Region) -> Result<()> {
        let ranks = self.world_size();
        if ranks == 1 {
            return Ok(());
        }
        let posted = self.post(device, values)?;
        if let Some(parts) = self.gathered_parts(values, exchange) {
            return stack(device, posted, 0, parts);
        }
        // A reduce-scatter and then an all-gather: each rank sums one segment, so its traffic does not grow with the
        // ranks.
        let segment = |rank: usize| values.slice(values.count() * rank / ranks..values.count() * (rank + 1) / ranks);
        let own = segment(self.rank)?;
        if own.count() > 0 {
            let parts = Tensor::new(exchange, ranks, own.count(), values.element)?;
            stack(device, posted, (own.offset - values.offset) as usize, parts)?;
            device.run(Op::Sum(Sum { parts, output: own }))?;
        }
        self.gather_parts(device, segment)
    }

    fn all_gather(&self, device: &mut dyn Device, rows: Tensor) -> Result<()> {
        let row = |rank: usize| rows.slice(rank * rows.columns..(rank + 1) * rows.columns);
        if self.world_size() == 1 { Ok(()) } else { self.gather_parts(device, row) }
    }

    fn all_reduce_output(&self, values: Tensor, exchange: Region) -> Tensor {
        self.gathered_parts(values, exchange).unwrap_or(values)
    }

    fn share_tasks(&self, queue: Arc<TaskQueue>) -> bool {
        self.group.tasks[self.rank].get_or_init(|| queue);
        self.world_size() > 1
    }
}

impl Drop for SharedMemoryCommunicator {
    fn drop(&mut self) {
        self.group.broken.store(true, SeqCst);
        self.group.changed.notify();
    }
}

/// The communicator of a rank that has no others: its collectives do nothing.
pub fn single_rank() -> Box<dyn Communicator> {
    Box::new(SharedMemoryCommunicator::group(1).remove(0))
}

/// Fills `parts` with an equal slice of each mailbox, from byte `start` on, in rank order.
fn stack(device: &mut dyn Device, mailboxes: &[Mailbox], start: usize, parts: Tensor) -> Result<()> {
    let each = parts.count() / mailboxes.len();
    let mut ranks = mailboxes.iter().enumerate();
    ranks.try_for_each(|(rank, mailbox)| collect(device, mailbox, start, parts.slice(rank * each..(rank + 1) * each)?))
}

fn collect(device: &mut dyn Device, mailbox: &Mailbox, start: usize, target: Tensor) -> Result<()> {
    let mailbox = mailbox.read().unwrap_or_else(PoisonError::into_inner);
    let data = mailbox.get(start..start + target.bytes());
    device.write(target.offset, data.ok_or_else(|| Error::InvalidOp("the ranks are summing different sizes".into()))?)
}
