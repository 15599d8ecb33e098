//! One item of a stream or a graph.

use std::sync::Arc;

use super::Mark;
use crate::collective::{Collective, Member};
use crate::context::Context;
use crate::machine::Traffic;
use crate::status::Result;

type Body<T> = Arc<dyn Fn(&Context) -> Result<T> + Send + Sync>;

#[derive(Clone)]
pub enum Work {
    /// A kernel, a product or a collective.
    Launch { name: Arc<str>, body: Body<Traffic>, meets: Option<(Member, Collective)>, from_graph: bool },
    /// A copy or a memset.
    Transfer { name: &'static str, body: Body<()> },
    /// Precedes the nodes of a launched graph.
    GraphStart,
    /// Holds the stream until another has got this far.
    Await(Mark),
}

impl Work {
    pub fn launch(name: &str, body: impl Fn(&Context) -> Result<Traffic> + Send + Sync + 'static) -> Self {
        Self::Launch { name: name.into(), body: Arc::new(body), meets: None, from_graph: false }
    }

    pub fn collective(
        member: Member,
        collective: Collective,
        body: impl Fn(&Context) -> Result<Traffic> + Send + Sync + 'static,
    ) -> Self {
        let name = collective.kind.name().into();
        Self::Launch { name, body: Arc::new(body), meets: Some((member, collective)), from_graph: false }
    }

    pub fn transfer(name: &'static str, body: impl Fn(&Context) -> Result + Send + Sync + 'static) -> Self {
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
            Self::Launch { meets, .. } => meets.clone(),
            _ => None,
        }
    }

    pub fn run(&self, context: &Context) -> Result {
        let gpu = context.gpu;
        match self {
            Self::Launch { name, body, from_graph, .. } => {
                gpu.counters().count_launch(name, *from_graph);
                if !gpu.is_hung() {
                    let traffic = body(context)?;
                    gpu.counters().count_traffic(name, traffic);
                }
            }
            Self::Transfer { name, body } => body(context).map_err(|error| error.illegal_in(name))?,
            Self::GraphStart => gpu.start_graph()?,
            Self::Await(mark) => mark.reach(),
        }
        Ok(())
    }
}
