//! Captures work once as CUDA graphs, so that a decode step is one launch.

use std::rc::Rc;

use super::graph::{Graph, Segment};
use super::state::Cuda;
use crate::{Device, Error, Result};

impl Cuda {
    /// Captures the ops and all-reduces of `work` under `key`, without running them. `work` must not read or write the
    /// device's memory from the host. The graph lasts as long as the arena.
    pub fn capture(&mut self, key: usize, work: impl FnOnce(&mut dyn Device) -> Result<()>) -> Result<()> {
        let recording = Rc::from(self.record(work)?);
        self.graphs.insert(key, recording);
        Ok(())
    }

    /// The smallest captured key that is at least `key`.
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
            // SAFETY: the arena that the graph refers to is alive: `allocate` drops the graphs first.
            Segment::Graph(graph) => unsafe { graph.launch(&self.context) },
            Segment::AllReduce(values, exchange) => self.all_reduce(*values, *exchange).map(drop),
        })
    }
}
