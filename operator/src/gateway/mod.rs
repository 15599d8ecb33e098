//! `shardwright-operator gateway`: runs the proxy of the crate `shardwright-gateway` on what it finds in the cluster.

mod discovery;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use clap::{Args, value_parser};
use kube::Client;
use shardwright_gateway::{Gateway, Limits, metrics_routes, serve};

use crate::process;

/// More only cost memory: one thread forwards tens of thousands of tokens a second.
pub const MAX_THREADS: usize = 4;

#[derive(Args)]
pub struct Arguments {
    /// Where to take requests
    #[arg(long, value_name = "ADDRESS", default_value = "[::]:8000")]
    listen: SocketAddr,

    /// Where to serve /livez, /readyz and /metrics [default: nowhere]
    #[arg(long, value_name = "ADDRESS")]
    metrics_listen: Option<SocketAddr>,

    /// The operator's Service, in the gateway's own namespace
    #[arg(long, value_name = "NAME", default_value = "shardwright-operator")]
    operator_service: String,

    /// Offer only the models of this namespace [default: all]
    #[arg(long, value_name = "NAMESPACE")]
    watch_namespace: Option<String>,

    /// The most connections of clients
    #[arg(long, value_name = "N", default_value_t = Limits::default().connections, value_parser = between(1))]
    max_connections: usize,

    /// The memory for the bodies of all requests that no pod has begun to answer
    #[arg(long, value_name = "MIB", default_value_t = Limits::default().body_memory_bytes >> 20)]
    #[arg(value_parser = between(16))]
    body_memory_mib: usize,

    /// The most requests that wait for a pod; one model gets a quarter of them
    #[arg(long, value_name = "N", default_value_t = Limits::default().waiting, value_parser = between(1))]
    max_waiting: usize,

    /// How long a request may wait for a pod
    #[arg(long, value_name = "SECONDS", default_value_t = Limits::default().wait.as_secs())]
    #[arg(value_parser = value_parser!(u64).range(1..=86400))]
    wait_seconds: u64,
}

fn between(least: u64) -> RangedU64ValueParser<usize> {
    (least..=1_000_000).into()
}

pub async fn run(arguments: Arguments, client: Client, stop: impl Future) -> Result<()> {
    let gateway = Arc::new(Gateway::new(Limits {
        connections: arguments.max_connections,
        body_memory_bytes: arguments.body_memory_mib << 20,
        waiting: arguments.max_waiting,
        wait: Duration::from_secs(arguments.wait_seconds),
    })?);
    discovery::watch(&gateway, client, arguments.watch_namespace.as_deref(), &arguments.operator_service).await?;

    let listener = process::listen(arguments.listen)?;
    if let Some(address) = arguments.metrics_listen {
        tokio::spawn(axum::serve(process::listen(address)?, metrics_routes(gateway.clone())).into_future());
    }
    serve(listener, gateway, stop).await;
    Ok(())
}
