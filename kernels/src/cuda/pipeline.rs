//! Sending tensors between pipeline stages, by NCCL.

use cudarc::nccl::sys::ncclComm_t;
use cudarc::nccl::sys::ncclDataType_t::ncclUint8;

use super::library::call;
use super::nccl::{Handle, NcclId, explain};
use super::state::Cuda;
use crate::{Device, Error, Result, Tensor};

impl Cuda {
    /// Joins the pipeline-parallel group, which has one rank for each stage. Returns once every stage has called this
    /// with the same `id`. The tensor-parallel group is not affected.
    pub fn join_pipeline(&mut self, id: NcclId, stage: usize, stages: usize) -> Result<()> {
        if self.pipeline.is_some() {
            return Err(Error::InvalidOp("this rank has already joined a pipeline".into()));
        }
        self.context.enter()?;
        self.pipeline = Some(Handle::join(id, stage, stages)?);
        Ok(())
    }

    /// Queues a send of the bytes of `values` to `stage`, which must [`receive`](Self::receive) as many. Later work on
    /// the stream may wait until it has, and for ever if it has died. Dropping the device abandons a queued send.
    ///
    /// The first send to a stage, and the first receive from one, block the host until that stage makes the matching
    /// call. They also load code and take memory, so make them [`between_barriers`](Self::between_barriers). As beside
    /// a collective, no code may be loaded while a send or a receive is queued.
    pub fn send(&mut self, values: Tensor, stage: usize) -> Result<()> {
        let (communicator, peer) = self.pipeline_peer(stage)?;
        let (address, stream) = (self.data_ptr(values)?, self.context.stream.cast());
        self.context.enter()?;
        // SAFETY: the communicator is alive, and the values lie in the arena.
        unsafe { call!(nccl::ncclSend(address as _, values.bytes(), ncclUint8, peer, communicator, stream)) }
            .map_err(explain)
    }

    /// Waits for the queued sends, and so for all work before them.
    pub fn await_sends(&self) -> Result<()> {
        self.context.enter()?;
        self.context.synchronize()
    }

    /// Queues a receive into `values` of what `stage` [sends](Self::send) next.
    pub fn receive(&mut self, values: Tensor, stage: usize) -> Result<()> {
        let (communicator, peer) = self.pipeline_peer(stage)?;
        let (address, stream) = (self.data_ptr(values)?, self.context.stream.cast());
        self.context.enter()?;
        // SAFETY: the communicator is alive, and the values lie in the arena.
        unsafe { call!(nccl::ncclRecv(address as _, values.bytes(), ncclUint8, peer, communicator, stream)) }
            .map_err(explain)
    }

    /// The communicator, and the rank of `stage` in it.
    fn pipeline_peer(&self, stage: usize) -> Result<(ncclComm_t, i32)> {
        let Some(Handle { communicator, rank, ranks }) = self.pipeline else {
            return Err(Error::InvalidOp("this rank has not joined a pipeline".into()));
        };
        match i32::try_from(stage) {
            Ok(peer) if peer < ranks && peer != rank => Ok((communicator, peer)),
            _ => Err(Error::InvalidOp(format!("stage {stage} is no peer of stage {rank} among {ranks}"))),
        }
    }
}
