//! The copy collective: an all-reduce through host memory, which needs no peer access.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, PoisonError, RwLock};

use shardwright_planner::Region;

use crate::cpu::Signal;
use crate::{Device, Element, Error, Op, Result, Sum, Tensor};

/// One rank's link to the others of its replica. Dropping it fails their waits, so that none hangs.
pub struct Peers {
    rank: usize,
    group: Arc<Group>,
}

struct Group {
    /// What each rank brings to the sum.
    offered: Vec<RwLock<Vec<u8>>>,
    /// The segment of the sum that each rank has computed.
    summed: Vec<RwLock<Vec<u8>>>,
    arrivals: AtomicUsize,
    broken: AtomicBool,
    changed: Signal,
}

impl Peers {
    /// A link for each rank, in order.
    pub fn group(ranks: usize) -> Vec<Self> {
        let mailboxes = || (0..ranks).map(|_| RwLock::default()).collect();
        let group = Arc::new(Group {
            offered: mailboxes(),
            summed: mailboxes(),
            arrivals: AtomicUsize::new(0),
            broken: AtomicBool::new(false),
            changed: Signal::default(),
        });
        (0..ranks).map(|rank| Self { rank, group: group.clone() }).collect()
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn count(&self) -> usize {
        self.group.offered.len()
    }

    /// Each rank sums one segment and shares it, so all end with the same bits.
    pub(crate) fn all_reduce(&self, device: &mut dyn Device, values: Tensor, exchange: Region) -> Result<()> {
        let ranks = self.count();
        if ranks == 1 {
            return Ok(());
        }
        let segment = |rank: usize| values.slice(values.count() * rank / ranks..values.count() * (rank + 1) / ranks);
        let own = segment(self.rank)?;

        post(device, values, &self.group.offered[self.rank])?;
        self.meet()?;
        if own.count() > 0 {
            let parts = Tensor::new(exchange, ranks, own.count(), Element::F32)?;
            for (rank, mailbox) in self.group.offered.iter().enumerate() {
                let part = parts.slice(rank * own.count()..(rank + 1) * own.count())?;
                collect(device, part, mailbox, (own.offset - values.offset) as usize)?;
            }
            device.run(Op::Sum(Sum { parts, output: own }))?;
        }
        post(device, own, &self.group.summed[self.rank])?;
        self.meet()?;
        let mut others = self.group.summed.iter().enumerate().filter(|(rank, _)| *rank != self.rank);
        others.try_for_each(|(rank, mailbox)| collect(device, segment(rank)?, mailbox, 0))
    }

    /// Waits until every rank has come here.
    pub(crate) fn meet(&self) -> Result<()> {
        let Group { arrivals, broken, changed, .. } = &*self.group;
        let arrival = arrivals.fetch_add(1, SeqCst) + 1;
        let complete = arrival.next_multiple_of(self.count());
        if arrival == complete {
            changed.notify();
        }
        changed.wait_until(|| arrivals.load(SeqCst) >= complete || broken.load(SeqCst));
        if arrivals.load(SeqCst) >= complete { Ok(()) } else { Err(Error::PeerStopped) }
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.group.broken.store(true, SeqCst);
        self.group.changed.notify();
    }
}

fn post(device: &mut dyn Device, source: Tensor, mailbox: &RwLock<Vec<u8>>) -> Result<()> {
    let mut mailbox = mailbox.write().unwrap_or_else(PoisonError::into_inner);
    mailbox.resize(source.bytes(), 0);
    device.read(source.offset, &mut mailbox)
}

fn collect(device: &mut dyn Device, target: Tensor, mailbox: &RwLock<Vec<u8>>, start: usize) -> Result<()> {
    let mailbox = mailbox.read().unwrap_or_else(PoisonError::into_inner);
    let data = mailbox.get(start..start + target.bytes());
    device.write(target.offset, data.ok_or_else(|| Error::InvalidOp("the ranks are summing different sizes".into()))?)
}
