//! Records work once as CUDA graphs, so that a decode step is one launch.

use std::ptr::null_mut;
use std::rc::Rc;

use cudarc::driver::sys::{CUgraphExec, CUstreamCaptureMode};
use shardwright_ops::Region;

use super::Cuda;
use super::context::Context;
use super::library::call;
use crate::{Device, Error, Result, Tensor};

/// The copy collective goes through the host, which a graph cannot hold, so it cuts a recording into segments.
pub(super) enum Segment {
    Graph(Graph),
    Exchange(Tensor, Region),
}

/// Its context must be current whenever it is used or dropped.
pub(super) struct Graph(CUgraphExec);

impl Cuda {
    /// Records the ops and all-reduces of `work` without running them. It must neither read nor write.
    /// The recording lasts as long as the arena.
    pub fn capture(&mut self, key: usize, work: impl FnOnce(&mut dyn Device) -> Result<()>) -> Result<()> {
        let recording = Rc::from(self.record(work)?);
        self.graphs.insert(key, recording);
        Ok(())
    }

    /// The smallest key of a recording that is at least `key`.
    pub fn captured_at_least(&self, key: usize) -> Option<usize> {
        self.graphs.range(key..).next().map(|(key, _)| *key)
    }

    pub fn replay(&mut self, key: usize) -> Result<()> {
        let recording = self.graphs.get(&key).cloned();
        self.play(&recording.ok_or_else(|| Error::InvalidOp(format!("nothing was captured as {key}")))?)
    }

    pub(super) fn record(&mut self, work: impl FnOnce(&mut dyn Device) -> Result<()>) -> Result<Vec<Segment>> {
        self.context.enter()?;
        Graph::begin(&self.context)?;
        self.recording = Some(Vec::new());
        let worked = work(self);
        // The capture is ended even after an error, or the stream would stay unusable.
        let (mut segments, last) = (self.recording.take().unwrap_or_default(), Graph::end(&self.context));
        worked?;
        segments.push(Segment::Graph(last?));
        Ok(segments)
    }

    pub(super) fn play(&mut self, recording: &[Segment]) -> Result<()> {
        self.context.enter()?;
        recording.iter().try_for_each(|segment| match segment {
            // SAFETY: the graph is alive, and so is the arena that it refers to: `allocate` drops the graphs first.
            Segment::Graph(graph) => unsafe { call!(driver::cuGraphLaunch(graph.0, self.context.stream)) },
            Segment::Exchange(values, exchange) => self.all_reduce(*values, *exchange).map(drop),
        })
    }
}

/// Ends the segment being captured, notes an exchange, and begins the next.
pub(super) fn cut(segments: &mut Vec<Segment>, context: &Context, values: Tensor, exchange: Region) -> Result<()> {
    segments.extend([Segment::Graph(Graph::end(context)?), Segment::Exchange(values, exchange)]);
    Graph::begin(context)
}

impl Graph {
    fn begin(context: &Context) -> Result<()> {
        // Other ranks' threads carry on meanwhile, which the global mode would forbid.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive.
        unsafe { call!(driver::cuStreamBeginCapture_v2(context.stream, mode)) }
    }

    /// Uploading now makes the driver take the graph's memory before it is measured, not at the first launch.
    fn end(context: &Context) -> Result<Self> {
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
