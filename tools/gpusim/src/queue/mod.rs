//! Work on its way to a GPU. It runs as late as the rules allow, so that a missing wait shows.

mod capture;
mod stream;
mod work;

pub use capture::{Capture, Mode, forbid_during_capture};
pub use stream::{Position, Stream};
pub use work::{Graph, Work};

use std::sync::Arc;

use crate::machine::Charge;

/// What an event was last recorded after.
#[derive(Clone)]
pub enum Event {
    Unrecorded,
    After(Position),
    Captured(Arc<Capture>),
}

pub struct GraphExec {
    pub graph: Arc<Graph>,
    pub _charge: Charge,
}
