//! One URL for all models.
//!
//! A request passes through `server` and `routes`. Its `body` is read, and `request` finds its model and its `prefix`.
//! The `table` gives the model's `pool` of pods, the `balancer` picks one, and the `proxy` forwards to it. While there is
//! none, `wake` holds the request.
//!
//! Nothing here knows Kubernetes: the operator's `gateway` command watches the cluster, and fills the [`Table`].

mod balancer;
mod body;
mod client;
mod error;
mod limits;
mod metrics;
mod pool;
mod prefix;
mod proxy;
mod request;
mod routes;
mod server;
mod table;
mod wake;

pub use limits::Limits;
pub use pool::Endpoint;
pub use proxy::Gateway;
pub use routes::{MODEL_ROUTES, metrics_routes};
pub use server::serve;
pub use table::{ModelName, Table};
