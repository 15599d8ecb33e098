//! Reserves memory for a connection. hyper does not tell the size of its buffers, so that is worked out from the I/O.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use shardwright_engine::{MemoryBudget, Reservation};

use crate::limits;

const TASK_BYTES: usize = 8 << 10;
const LEAST_BUFFER_BYTES: usize = 8 << 10;

pub struct SocketMemory {
    reservation: Reservation,
    reserved: usize,
    /// Of all connections.
    total: Arc<AtomicUsize>,
    /// The bytes read since the last write.
    received: usize,
    /// The most that each buffer has held. They grow by doubling, and do not shrink.
    read_buffer: usize,
    write_buffer: usize,
}

impl SocketMemory {
    pub fn new(budget: &Arc<MemoryBudget>, total: &Arc<AtomicUsize>) -> Option<Self> {
        let (reservation, total) = (budget.reservation_for_connection(), total.clone());
        let mut memory = Self { reservation, reserved: 0, total, received: 0, read_buffer: 0, write_buffer: 0 };
        memory.reserve().is_ok().then_some(memory)
    }

    pub fn after_read(&mut self, bytes: usize) -> io::Result<()> {
        self.received += bytes;
        self.read_buffer = self.read_buffer.max(self.received.min(limits::HEADER_BYTES));
        self.reserve()
    }

    /// A short write is covered by the least buffers. So it cannot fail, and a stream that is being read is not cut.
    pub fn before_write(&mut self, bytes: usize) -> io::Result<()> {
        (self.received, self.write_buffer) = (0, self.write_buffer.max(bytes));
        self.reserve()
    }

    fn reserve(&mut self) -> io::Result<()> {
        let buffers = [self.read_buffer, self.write_buffer].map(|bytes| LEAST_BUFFER_BYTES.max(2 * bytes));
        let growth = TASK_BYTES + buffers[0] + buffers[1] - self.reserved;
        if growth > 0 {
            self.reservation.grow(growth).map_err(io::Error::other)?;
            self.reserved += growth;
            self.total.fetch_add(growth, Ordering::Relaxed);
        }
        Ok(())
    }
}

impl Drop for SocketMemory {
    fn drop(&mut self) {
        self.total.fetch_sub(self.reserved, Ordering::Relaxed);
    }
}
