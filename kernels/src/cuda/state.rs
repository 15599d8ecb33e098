//! What one GPU rank holds. Its methods are in `device.rs`, and in a file for each kind of op.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use super::arena::Arena;
use super::blas::Blas;
use super::context::Context;
use super::graph::Segment;
use super::matmul_choices::Products;
use super::module::Module;
use super::nccl::Handle;
use super::staging::{Readback, Staging};
use crate::communicator::Communicator;

/// A [`Device`](crate::Device) on one GPU.
pub struct Cuda {
    pub(super) products: Products,
    /// The kinds and sizes that [`at_first_use`](Self::at_first_use) has already run.
    pub(super) used: HashSet<(&'static str, usize)>,
    // Fields are dropped in this order: graphs before what they use, and the context last.
    /// The finished segments of a capture that is under way.
    pub(super) recording: Option<Vec<Segment>>,
    pub(super) uses_graphs: bool,
    pub(super) graphs: BTreeMap<usize, Rc<[Segment]>>,
    /// The pipeline-parallel group. It is aborted early, as freeing memory would wait for a queued send or receive.
    pub(super) pipeline: Option<Handle>,
    pub(super) communicator: Rc<dyn Communicator>,
    pub(super) blas: Blas,
    pub(super) module: Module,
    pub(super) arena: Arena,
    pub(super) staging: Staging,
    pub(super) readback: Readback,
    pub(super) context: Context,
}
