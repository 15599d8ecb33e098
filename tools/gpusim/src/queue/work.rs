//! One item of a stream or a graph.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::collective::{Collective, Member};
use crate::device::Device;
use crate::machine::Traffic;
use crate::status::{Result, Status, print_error};

type Body<T> = Arc<dyn Fn(&Device) -> Result<T> + Send + Sync>;

#[derive(Clone)]
pub enum Work {
    /// A kernel, a product or a collective.
    Launch { name: Arc<str>, body: Body<Traffic>, collective: Option<(Member, Collective)>, from_graph: bool },
    /// A copy or a memset.
    Transfer { name: &'static str, body: Body<()> },
    /// Precedes the nodes of a launched graph.
    GraphStart,
}

impl Work {
    pub fn launch(name: &str, body: impl Fn(&Device) -> Result<Traffic> + Send + Sync + 'static) -> Self {
        Self::Launch { name: name.into(), body: Arc::new(body), collective: None, from_graph: false }
    }

    pub fn collective(
        member: Member,
        collective: Collective,
        body: impl Fn(&Device) -> Result<Traffic> + Send + Sync + 'static,
    ) -> Self {
        let name = collective.kind.name().into();
        Self::Launch { name, body: Arc::new(body), collective: Some((member, collective)), from_graph: false }
    }

    pub fn transfer(name: &'static str, body: impl Fn(&Device) -> Result + Send + Sync + 'static) -> Self {
        Self::Transfer { name, body: Arc::new(body) }
    }

    pub fn into_node(mut self) -> Self {
        if let Self::Launch { from_graph, .. } = &mut self {
            *from_graph = true;
        }
        self
    }

    pub fn as_collective(&self) -> Option<(Member, Collective)> {
        match self {
            Self::Launch { collective, .. } => collective.clone(),
            _ => None,
        }
    }

    /// Runs the work, and makes any fault the device's sticky error.
    pub fn execute(&self, device: &Device) {
        // A panic must not leave the stream running for ever.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.run(device)));
        if let Err(fault) = outcome.unwrap_or_else(|_| Err(Status::Unknown.because("the simulator has a bug"))) {
            print_error(format_args!("GPU {}: {}", device.gpu.index, fault.cause));
            device.fail(fault.status);
        }
    }

    fn run(&self, device: &Device) -> Result {
        let gpu = device.gpu;
        match self {
            Self::Launch { name, body, from_graph, .. } => {
                gpu.counters().count_launch(name, *from_graph);
                if !gpu.is_hung() {
                    let traffic = body(device)?;
                    gpu.counters().count_traffic(name, traffic);
                }
            }
            Self::Transfer { name, body } => body(device).map_err(|error| error.illegal_in(name))?,
            Self::GraphStart => gpu.start_graph()?,
        }
        Ok(())
    }
}

/// A captured stream is a chain, so a graph is a list.
pub type Graph = Vec<Work>;
