//! A CUDA graph, and the segments of a captured step.

use std::ptr::null_mut;

use cudarc::driver::sys::{CUgraphExec, CUstreamCaptureMode};

use super::context::Context;
use super::library::call;
use crate::{Region, Result, Tensor};

/// A graph cannot hold an all-reduce that goes through the host. So a step with those is captured piecewise, as graphs
/// with all-reduces between them.
pub(super) enum Segment {
    Graph(Graph),
    AllReduce(Tensor, Region),
}

/// Its context must be current whenever it is used or dropped.
pub(super) struct Graph(CUgraphExec);

/// Ends the graph that is being captured, notes an all-reduce, and begins the next graph.
pub(super) fn cut(segments: &mut Vec<Segment>, context: &Context, values: Tensor, exchange: Region) -> Result<()> {
    segments.extend([Segment::Graph(Graph::end(context)?), Segment::AllReduce(values, exchange)]);
    Graph::begin(context)
}

impl Graph {
    /// # Safety
    /// The arena in which the graph was captured must still be allocated.
    pub unsafe fn launch(&self, context: &Context) -> Result<()> {
        // SAFETY: the graph and the stream are alive, and the caller vouches for the arena.
        unsafe { call!(driver::cuGraphLaunch(self.0, context.stream)) }
    }

    pub fn begin(context: &Context) -> Result<()> {
        // Other ranks' threads keep making CUDA calls meanwhile, which the global mode would forbid.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive.
        unsafe { call!(driver::cuStreamBeginCapture_v2(context.stream, mode)) }
    }

    /// Also uploads the graph, so that the driver allocates its memory before that is measured, and not at the first
    /// launch.
    pub fn end(context: &Context) -> Result<Self> {
        let (mut captured, mut executable) = (null_mut(), null_mut());
        // SAFETY: the pointers are to live handles, and the captured graph is not used after it is destroyed.
        unsafe {
            call!(driver::cuStreamEndCapture(context.stream, &mut captured))?;
            let instantiated = call!(driver::cuGraphInstantiateWithFlags(&mut executable, captured, 0));
            call!(driver::cuGraphDestroy(captured))?;
            instantiated?;
            let graph = Self(executable);
            call!(driver::cuGraphUpload(executable, context.stream)).map(|()| graph)
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is alive and not used again; the driver lets launches in flight finish.
        let _ = unsafe { call!(driver::cuGraphExecDestroy(self.0)) };
    }
}
