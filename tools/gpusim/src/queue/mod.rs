//! Work on its way to a GPU. It runs as late as the rules allow, so that a missing wait shows.

mod capture;
mod stream;
mod work;

pub use capture::{Capture, Mode, forbid_during_capture};
pub use stream::{Mark, Stream};
pub use work::Work;

use std::sync::Arc;

use crate::machine::Charge;

/// What an event was last recorded after.
#[derive(Clone)]
pub enum Event {
    Unrecorded,
    After(Mark),
    Captured(Arc<Capture>),
}

/// A captured stream is a chain, so a graph is a list.
pub type Graph = Vec<Work>;

pub struct Executable {
    pub graph: Arc<Graph>,
    pub _charge: Charge,
}
