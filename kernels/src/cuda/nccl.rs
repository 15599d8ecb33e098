//! The all-reduce by NCCL.

use std::ptr::null_mut;

use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use super::arena::Arena;
use super::context::Context;
use super::library::{Library, call};
use crate::{Peers, Result, Tensor};

/// Names a communicator. One is made, and given to every rank.
#[derive(Clone, Copy)]
pub struct NcclId(ncclUniqueId);

impl NcclId {
    pub fn new() -> Result<Self> {
        Library::Nccl.probe()?;
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: NCCL is loaded, and the pointer is to a live id.
        unsafe { call!(nccl::ncclGetUniqueId(&mut id)) }?;
        Ok(Self(id))
    }
}

/// Its context must be current whenever it is used or dropped.
pub(super) struct Communicator(ncclComm_t);

impl Communicator {
    /// Returns once every rank has joined.
    pub fn join(id: NcclId, peers: &Peers) -> Result<Self> {
        let mut communicator = null_mut();
        // SAFETY: `id` proves that NCCL is loaded, and the pointer is to a live handle.
        unsafe { call!(nccl::ncclCommInitRank(&mut communicator, peers.count() as i32, id.0, peers.rank() as i32)) }?;
        Ok(Self(communicator))
    }

    pub fn all_reduce(&self, context: &Context, arena: &Arena, values: Tensor) -> Result<()> {
        let address = arena.checked_address(values.offset, values.count() * size_of::<f32>())?;
        let (float, sum, stream) = (ncclDataType_t::ncclFloat32, ncclRedOp_t::ncclSum, context.stream.cast());
        // SAFETY: the communicator is alive, and the values lie in the arena.
        unsafe { call!(nccl::ncclAllReduce(address as _, address as _, values.count(), float, sum, self.0, stream)) }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: the communicator is alive, and is not used again. Unlike destroying, aborting waits for no peer.
        let _ = unsafe { call!(nccl::ncclCommAbort(self.0)) };
    }
}
