//! Reads a model's config.json without blocking a reconcile: by a background task, or by a Job if it is on a volume.

pub mod folder;
pub mod job;
pub mod remote;
