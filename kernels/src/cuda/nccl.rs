//! NCCL's communicators, and the collectives by them.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::rc::Rc;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use serde::{Deserialize, Serialize};

use super::context::Context;
use super::library::{Library, call, function};
use crate::communicator::Communicator;
use crate::{Device, Dtype, Element, Error, Region, Result, Tensor};

/// Names a communicator. One is made, and given to every rank.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
// NCCL's 128 bytes, in rows, as serde knows arrays of up to 32.
pub struct NcclId([[u8; 32]; 4]);

impl NcclId {
    pub fn new() -> Result<Self> {
        Library::Nccl.probe()?;
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: NCCL is loaded, and the pointer is to a live id.
        unsafe { call!(nccl::ncclGetUniqueId(&mut id)) }.map_err(explain)?;
        Ok(Self(bytemuck::cast(id.internal)))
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

/// It belongs to one [`Cuda`](super::Cuda), whose context must be current whenever it is used or dropped, and which is
/// the only device that it is given.
pub(super) struct NcclCommunicator {
    /// The communicator that the rank started with, for barriers. Dropping it first frees the ranks that wait in one.
    host: Rc<dyn Communicator>,
    handle: Handle,
    stream: CUstream,
}

/// One rank's end of a communicator.
pub(super) struct Handle {
    pub communicator: ncclComm_t,
    pub rank: i32,
    pub ranks: i32,
}

impl Handle {
    /// Returns once every rank has joined.
    pub fn join(id: NcclId, rank: usize, ranks: usize) -> Result<Self> {
        let (rank, ranks) = match i32::try_from(ranks) {
            Ok(count) if rank < ranks => (rank as i32, count),
            _ => return Err(Error::InvalidOp(format!("NCCL has no rank {rank} among {ranks}"))),
        };
        // The id may come from another process.
        Library::Nccl.probe()?;
        let (mut communicator, id) = (null_mut(), ncclUniqueId { internal: bytemuck::cast(id.0) });
        // SAFETY: NCCL is loaded, and the pointer is to a live handle.
        unsafe { call!(nccl::ncclCommInitRank(&mut communicator, ranks, id, rank)) }.map_err(explain)?;
        Ok(Self { communicator, rank, ranks })
    }
}

impl NcclCommunicator {
    /// Returns once every rank has joined.
    pub fn join(id: NcclId, host: Rc<dyn Communicator>, context: &Context) -> Result<Self> {
        let handle = Handle::join(id, host.rank(), host.world_size())?;
        Ok(Self { host, handle, stream: context.stream })
    }
}

impl Communicator for NcclCommunicator {
    fn rank(&self) -> usize {
        self.host.rank()
    }

    fn world_size(&self) -> usize {
        self.host.world_size()
    }

    fn barrier(&self) -> Result<()> {
        self.host.barrier()
    }

    fn is_stream_ordered(&self) -> bool {
        true
    }

    fn all_reduce(&self, device: &mut dyn Device, values: Tensor, _exchange: Region) -> Result<()> {
        let address = device.data_ptr(values)?;
        let float = match values.element {
            Element::F32 => ncclDataType_t::ncclFloat32,
            Element::Half(Dtype::Bf16) => ncclDataType_t::ncclBfloat16,
            Element::Half(Dtype::F16) => ncclDataType_t::ncclFloat16,
            _ => return Err(Error::InvalidOp(format!("{values:?} cannot be summed"))),
        };
        let (sum, handle, stream) = (ncclRedOp_t::ncclSum, self.handle.communicator, self.stream.cast());
        // SAFETY: the communicator is alive, and the values lie in the arena.
        unsafe { call!(nccl::ncclAllReduce(address as _, address as _, values.count(), float, sum, handle, stream)) }
            .map_err(explain)
    }

    fn all_gather(&self, device: &mut dyn Device, rows: Tensor) -> Result<()> {
        let each = rows.columns * rows.element.bytes();
        let all = device.data_ptr(Tensor { rows: self.world_size(), ..rows })?;
        let (own, byte) = (all + (each * self.rank()) as u64, ncclDataType_t::ncclUint8);
        let (handle, stream) = (self.handle.communicator, self.stream.cast());
        // SAFETY: the communicator is alive, and a row for each rank lies in the arena.
        unsafe { call!(nccl::ncclAllGather(own as _, all as _, each, byte, handle, stream)) }.map_err(explain)
    }
}

pub(super) fn explain(error: Error) -> Error {
    match (error, NcclId::last_error()) {
        (Error::Call { call, code }, Some(cause)) => {
            Error::Call { call, code: format!("{code} (NCCL says {cause:?})") }
        }
        (error, _) => error,
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the communicator is alive, and is not used again. Unlike destroying, aborting waits for no peer.
        let _ = unsafe { call!(nccl::ncclCommAbort(self.communicator)) };
    }
}
