//! Keeps the lazy loading of library code apart from the collectives, to avoid a deadlock.
//!
//! cuBLAS and NCCL load a kernel when it is first used. Loading waits for the GPU to be idle, and meanwhile holds a
//! lock that the process's other GPUs need too. If that GPU is spinning in a collective, and its peer needs the lock to
//! join the collective, both wait for ever: see openxla/xla#38932.

use super::state::Cuda;
use crate::Result;

impl Cuda {
    /// Runs `work` between two host barriers, at each of which every rank's GPU is idle. Every rank must call this.
    /// So `work` may load code, or run one collective, but not both.
    pub fn between_barriers(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.barrier()?;
        work(self)?;
        self.barrier()
    }

    /// As [`between_barriers`](Self::between_barriers), but only the first time that it is given this kind and size.
    pub fn at_first_use(
        &mut self,
        kind: &'static str,
        size: usize,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if self.used.insert((kind, size)) { self.between_barriers(work) } else { Ok(()) }
    }

    fn barrier(&self) -> Result<()> {
        self.context.enter()?;
        self.context.synchronize()?;
        self.communicator.barrier()
    }
}
