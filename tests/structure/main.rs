//! The shape of the workspace: which modules and crates may depend on which, and that no suite is left out.

mod crates;
mod modules;
mod rings;
mod workspace;
