//! Reads a model's config.json without blocking a reconcile: by a background task, or by a Job if only a pod can.

pub mod folder;
pub mod job;
pub mod remote;
pub mod report;
