//! How the ranks of a communicator find each other: as in NCCL, through a socket of the process that made the id.

use std::hash::{BuildHasher, RandomState};
use std::net::{SocketAddrV4, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::{io, thread};

use super::socket::{self, Secret, failure};
use crate::machine::Gpu;
use crate::status::{Result, Status, print_error, require};

const MAGIC: u64 = u64::from_le_bytes(*b"gpusimid");

/// Tells this process from others, whose ids may be the same in another namespace.
static PROCESS: LazyLock<u64> = LazyLock::new(random);

/// An `ncclUniqueId`: [`MAGIC`], the address to meet at, and the secret.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId([u8; 128]);

/// What a rank tells the others of itself.
#[derive(Clone, Copy)]
pub struct Peer {
    pub rank: usize,
    ranks: usize,
    process: u64,
    /// Counted in its own process.
    pub gpu: usize,
    pub broken_nvls: bool,
    /// Where it listens for the ranks that send to it.
    pub address: SocketAddrV4,
}

impl UniqueId {
    /// Starts the thread that the ranks meet at. It ends when they have.
    pub fn new() -> Result<Self> {
        let ((listener, address), secret) = (socket::listen()?, [random(), random()]);
        let root = thread::Builder::new().name("gpusim-bootstrap".into());
        root.spawn(move || introduce(&listener, secret)).map_err(failure("start a thread"))?;
        let mut words = [0; 16];
        words[..4].copy_from_slice(&[MAGIC, socket::encode(address), secret[0], secret[1]]);
        Ok(Self(bytemuck::cast(words)))
    }

    pub fn secret(self) -> Secret {
        let [_, _, first, second, ..] = self.words();
        [first, second]
    }

    /// Waits for all ranks, and gives them in rank order. If two of them clash, every rank fails.
    pub fn meet(self, own: Peer) -> Result<Vec<Peer>> {
        let [magic, root, ..] = self.words();
        require!(magic == MAGIC, InvalidValue, "the id is not from ncclGetUniqueId");
        let root = socket::decode(root);
        let ask = || -> io::Result<Vec<Peer>> {
            let socket = socket::connect(root, self.secret(), &own.encode())?;
            let [count] = socket::read(&socket)?;
            (0..count).map(|_| socket::read(&socket).map(Peer::decode)).collect()
        };
        let mut peers = ask().map_err(|error| {
            let cause = format!("the unique id was used before, or its maker at {root} is gone: {error}");
            Status::OperatingSystem.because(cause)
        })?;
        for (position, peer) in peers.iter().enumerate() {
            let Peer { rank, ranks, gpu, .. } = *peer;
            require!(ranks == own.ranks, InvalidValue, "this rank counts {} ranks, and another {ranks}", own.ranks);
            for other in &peers[..position] {
                require!(rank != other.rank, NotPermitted, "rank {rank} joined twice");
                // Each process has GPUs of its own, whatever their UUIDs.
                let apart = (peer.process, gpu) != (other.process, other.gpu);
                require!(apart, NotPermitted, "ranks {} and {rank} are both on GPU {gpu}", other.rank);
            }
        }
        peers.sort_by_key(|peer| peer.rank);
        Ok(peers)
    }

    fn words(self) -> [u64; 16] {
        bytemuck::cast(self.0)
    }
}

impl Peer {
    pub fn new(rank: usize, ranks: usize, gpu: &Gpu, address: SocketAddrV4) -> Self {
        Self { rank, ranks, process: *PROCESS, gpu: gpu.index, broken_nvls: gpu.faults.broken_nvls, address }
    }

    /// Whether it is in this process.
    pub fn is_local(&self) -> bool {
        self.process == *PROCESS
    }

    fn encode(&self) -> [u64; 6] {
        let Self { rank, ranks, process, gpu, broken_nvls, address } = *self;
        [rank as u64, ranks as u64, process, gpu as u64, broken_nvls.into(), socket::encode(address)]
    }

    fn decode([rank, ranks, process, gpu, broken_nvls, address]: [u64; 6]) -> Self {
        let [rank, ranks, gpu] = [rank, ranks, gpu].map(|word| word as usize);
        Self { rank, ranks, process, gpu, broken_nvls: broken_nvls != 0, address: socket::decode(address) }
    }
}

/// Waits until all ranks have come, or two disagree on how many there are, and tells each of all.
fn introduce(listener: &TcpListener, secret: Secret) {
    let mut arrived: Vec<(TcpStream, Peer)> = Vec::new();
    loop {
        let socket = match listener.accept() {
            Ok((socket, _)) => socket,
            Err(error) => return print_error(format_args!("the ranks of a communicator cannot meet: {error}")),
        };
        let Some(peer) = socket::greeting(&socket, secret).map(Peer::decode) else { continue };
        arrived.push((socket, peer));
        if arrived.len() == peer.ranks || peer.ranks != arrived[0].1.ranks {
            break;
        }
    }
    let mut answer = vec![arrived.len() as u64];
    answer.extend(arrived.iter().flat_map(|(_, peer)| peer.encode()));
    // This process may exit as soon as its own ranks have their answer.
    arrived.sort_by_key(|(_, peer)| peer.is_local());
    for (socket, _) in &arrived {
        // A rank that has died since shows when another first needs it.
        let _ = socket::write(socket, &answer);
    }
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}
