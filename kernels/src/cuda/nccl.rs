//! The collectives by NCCL.

use std::ffi::CStr;
use std::ptr::null_mut;

use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use shardwright_ops::Dtype;

use super::arena::Arena;
use super::context::Context;
use super::library::{Library, call, function};
use crate::{Element, Error, Peers, Result, Tensor};

/// Names a communicator. One is made, and given to every rank.
#[derive(Clone, Copy)]
pub struct NcclId(ncclUniqueId);

impl NcclId {
    pub fn new() -> Result<Self> {
        Library::Nccl.probe()?;
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: NCCL is loaded, and the pointer is to a live id.
        unsafe { call!(nccl::ncclGetUniqueId(&mut id)) }.map_err(explain)?;
        Ok(Self(id))
    }

    /// What NCCL last warned of in this process. Its status codes say next to nothing.
    pub fn last_error() -> Option<String> {
        // SAFETY: NCCL ignores the communicator, and returns a string that it keeps for the life of the process.
        let text = unsafe {
            let text = function!(nccl::ncclGetLastError(communicator)).ok()?(null_mut());
            CStr::from_ptr(text.as_ref()?).to_string_lossy()
        };
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }
}

/// Its context must be current whenever it is used or dropped.
pub(super) struct Communicator(ncclComm_t);

impl Communicator {
    /// Returns once every rank has joined.
    pub fn join(id: NcclId, peers: &Peers) -> Result<Self> {
        let mut communicator = null_mut();
        // SAFETY: `id` proves that NCCL is loaded, and the pointer is to a live handle.
        unsafe { call!(nccl::ncclCommInitRank(&mut communicator, peers.count() as i32, id.0, peers.rank() as i32)) }
            .map_err(explain)?;
        Ok(Self(communicator))
    }

    pub fn all_reduce(&self, context: &Context, arena: &Arena, values: Tensor) -> Result<()> {
        let address = arena.checked_address(values.offset, values.bytes())?;
        let float = match values.element {
            Element::F32 => ncclDataType_t::ncclFloat32,
            Element::Half(Dtype::Bf16) => ncclDataType_t::ncclBfloat16,
            Element::Half(Dtype::F16) => ncclDataType_t::ncclFloat16,
            _ => return Err(Error::InvalidOp(format!("{values:?} cannot be summed"))),
        };
        let (sum, stream) = (ncclRedOp_t::ncclSum, context.stream.cast());
        // SAFETY: the communicator is alive, and the values lie in the arena.
        unsafe { call!(nccl::ncclAllReduce(address as _, address as _, values.count(), float, sum, self.0, stream)) }
            .map_err(explain)
    }

    pub fn all_gather(&self, context: &Context, arena: &Arena, peers: &Peers, rows: Tensor) -> Result<()> {
        let each = rows.columns * rows.element.bytes();
        let all = arena.checked_address(rows.offset, each * peers.count())?;
        let (own, byte) = (all + (each * peers.rank()) as u64, ncclDataType_t::ncclUint8);
        // SAFETY: the communicator is alive, and a row for each rank lies in the arena.
        unsafe { call!(nccl::ncclAllGather(own as _, all as _, each, byte, self.0, context.stream.cast())) }
            .map_err(explain)
    }
}

fn explain(error: Error) -> Error {
    match (error, NcclId::last_error()) {
        (Error::Call { call, code }, Some(cause)) => {
            Error::Call { call, code: format!("{code} (NCCL says {cause:?})") }
        }
        (error, _) => error,
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: the communicator is alive, and is not used again. Unlike destroying, aborting waits for no peer.
        let _ = unsafe { call!(nccl::ncclCommAbort(self.0)) };
    }
}
