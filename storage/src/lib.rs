//! Reads model files from `s3://BUCKET/FOLDER` and `oci://REGISTRY/REPOSITORY:TAG`.
//!
//! [`Snapshot::open`] lists a model's files and pins them. Without a cache, it reads small files into memory, which is
//! enough to plan. With one, it also downloads. [`Access`] says whose credentials are used.

mod access;
mod cache;
mod error;
mod fetch;
mod guard;
mod oci;
mod s3;
mod snapshot;
mod store;
mod verify;
mod weights;

pub use access::Access;
pub use error::{Error, ErrorKind};
pub use snapshot::{Options, Snapshot, is_uri};
pub use weights::{check_weights, other_format};
