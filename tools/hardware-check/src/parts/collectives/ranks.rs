//! Helpers for the checks of collectives: a thread for each rank, arena slots, and data whose sum is known.

use anyhow::{Result, anyhow, bail, ensure};
use shardwright_kernels::cuda::{Cuda, NcclId};
use shardwright_kernels::{Bytes, Device, Element, Region, SharedMemoryCommunicator, Tensor};

use crate::findings::NOT_RUN;
use crate::parts::harness::Harness;

/// Large enough for the largest all-reduce and the padding of its exchange.
const SLOT: Bytes = Bytes::mib(40);
const SLOTS: u64 = 4;
/// The test data repeats after this many elements. It is a prime.
pub const PERIOD: usize = 251;

/// An id for so many ranks. If the host lacks the GPUs or NCCL, it says that the check is not run, and gives none.
pub fn nccl_id(ranks: usize) -> Result<Option<NcclId>> {
    if ranks < 2 {
        println!("{NOT_RUN}it takes two GPUs, as NCCL enqueues nothing for one rank");
        return Ok(None);
    }
    match NcclId::new() {
        Err(shardwright_kernels::Error::MissingLibrary { .. }) => {
            println!("{NOT_RUN}NCCL is absent");
            Ok(None)
        }
        id => Ok(Some(id?)),
    }
}

pub fn on_each_rank(ranks: usize, work: impl Fn(usize, SharedMemoryCommunicator) -> Result<()> + Sync) -> Result<()> {
    let mut failures: Vec<(usize, anyhow::Error)> = std::thread::scope(|scope| {
        let (links, work) = (SharedMemoryCommunicator::group(ranks).into_iter().enumerate(), &work);
        let threads = Vec::from_iter(links.map(|(rank, communicator)| scope.spawn(move || work(rank, communicator))));
        let outcomes = threads.into_iter().map(|thread| thread.join().unwrap_or(Err(anyhow!("it panicked"))));
        outcomes.enumerate().filter_map(|(rank, outcome)| Some((rank, outcome.err()?))).collect()
    });
    // List the rank that failed before those that only saw their peer stop.
    failures.sort_by_key(|(_, error)| matches!(error.downcast_ref(), Some(shardwright_kernels::Error::PeerStopped)));
    let failures = Vec::from_iter(failures.iter().map(|(rank, error)| format!("rank {rank} of {ranks}: {error:#}")));
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

pub fn open(harness: Harness, communicator: SharedMemoryCommunicator) -> Result<Cuda> {
    let mut cuda = harness.open_as_served(communicator)?;
    cuda.allocate(SLOT * SLOTS)?;
    Ok(cuda)
}

pub fn slot(index: u64) -> Region {
    Region { offset: index * SLOT.0, bytes: SLOT.0 }
}

/// Test data: integers small enough that their sum over the ranks is exact in any order, even in bf16. They differ by
/// rank and by round.
pub fn known(rank: usize, ranks: usize, round: usize) -> [f32; PERIOD] {
    std::array::from_fn(|at| ((at * at + at * rank + round + 1) % PERIOD % (1 + 256 / ranks)) as f32)
}

pub fn known_sum(ranks: usize, round: usize) -> [f32; PERIOD] {
    let each = Vec::from_iter((0..ranks).map(|rank| known(rank, ranks, round)));
    std::array::from_fn(|at| each.iter().map(|values| values[at]).sum())
}

/// Encodes `values`, repeated to `count` elements.
pub fn repeated(values: [f32; PERIOD], element: Element, count: usize) -> Vec<u8> {
    let mut bytes = element.encode(&values).repeat(count.div_ceil(PERIOD));
    bytes.truncate(count * element.bytes());
    bytes
}

pub fn expect(cuda: &mut Cuda, tensor: Tensor, expected: &[u8]) -> Result<()> {
    let mut found = vec![0; tensor.bytes()];
    cuda.read(tensor.offset, &mut found)?;
    if found == expected {
        return Ok(());
    }
    let pairs = tensor.element.decode(&found).into_iter().zip(tensor.element.decode(expected));
    match pairs.enumerate().find(|(_, (got, wanted))| got != wanted) {
        Some((index, (got, wanted))) => bail!("element {index} is {got}, and should be {wanted}"),
        // Only the sign of a zero differs.
        None => Ok(()),
    }
}
