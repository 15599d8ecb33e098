//! How a rank passes activations to the same rank of the next pipeline stage: by NCCL, or by TCP through the host.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use shardwright_kernels::Tensor;

use crate::backend::Backend;

/// So much goes through the host at a time.
const CHUNK_BYTES: usize = 1 << 20;

/// One rank's connections. The first stage has no previous one, and the last no next.
#[derive(Default)]
pub struct Sockets {
    pub previous: Option<TcpStream>,
    pub next: Option<TcpStream>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Neighbour {
    Previous,
    Next,
}

pub struct Links {
    pub stage: usize,
    pub stages: usize,
    /// None for NCCL.
    pub sockets: Option<Arc<Sockets>>,
}

impl Links {
    /// On a GPU with NCCL, this and [`receive`](Self::receive) only queue their work.
    pub fn send(&self, backend: &mut Backend, values: Tensor, to: Neighbour) -> Result<()> {
        let sent = match self.socket(to)? {
            Some(socket) => write(backend, values, socket),
            None => Ok(backend.cuda().context("NCCL needs a GPU")?.send(values, self.stage_of(to))?),
        };
        sent.with_context(|| format!("cannot send to node rank {}", self.stage_of(to)))
    }

    pub fn receive(&self, backend: &mut Backend, values: Tensor, from: Neighbour) -> Result<()> {
        let received = match self.socket(from)? {
            Some(socket) => read(backend, values, socket),
            None => Ok(backend.cuda().context("NCCL needs a GPU")?.receive(values, self.stage_of(from))?),
        };
        received.with_context(|| format!("cannot receive from node rank {}", self.stage_of(from)))
    }

    pub fn has(&self, neighbour: Neighbour) -> bool {
        if neighbour == Neighbour::Next { self.stage + 1 < self.stages } else { self.stage > 0 }
    }

    pub fn stage_of(&self, neighbour: Neighbour) -> usize {
        if neighbour == Neighbour::Next { self.stage + 1 } else { self.stage.saturating_sub(1) }
    }

    fn socket(&self, neighbour: Neighbour) -> Result<Option<&TcpStream>> {
        let Some(sockets) = &self.sockets else { return Ok(None) };
        let socket = if neighbour == Neighbour::Next { &sockets.next } else { &sockets.previous };
        socket.as_ref().map(Some).context("there is no such stage")
    }
}

/// Its size goes first. The receiver knows that from the batch, and so finds out if the stages are out of step.
fn write(backend: &mut Backend, values: Tensor, mut socket: &TcpStream) -> Result<()> {
    let mut buffer = (values.bytes() as u64).to_le_bytes().to_vec();
    for start in (0..values.bytes()).step_by(CHUNK_BYTES) {
        let header = buffer.len();
        buffer.resize(header + CHUNK_BYTES.min(values.bytes() - start), 0);
        backend.device().read(values.offset + start as u64, &mut buffer[header..])?;
        socket.write_all(&buffer)?;
        buffer.clear();
    }
    Ok(())
}

fn read(backend: &mut Backend, values: Tensor, mut socket: &TcpStream) -> Result<()> {
    let (mut size, mut buffer) = ([0; 8], vec![0; CHUNK_BYTES.min(values.bytes())]);
    socket.read_exact(&mut size)?;
    let size = u64::from_le_bytes(size);
    ensure!(size == values.bytes() as u64, "it sends {size} bytes, where {} are due", values.bytes());
    for start in (0..values.bytes()).step_by(CHUNK_BYTES) {
        let chunk = &mut buffer[..CHUNK_BYTES.min(values.bytes() - start)];
        socket.read_exact(chunk)?;
        backend.device().write(values.offset + start as u64, chunk)?;
    }
    Ok(())
}
