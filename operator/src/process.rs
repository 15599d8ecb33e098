//! What the operator and the gateway both need as servers: a log, sockets, and the signal to stop.

use std::io::{self, IsTerminal};
use std::net::SocketAddr;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

pub fn start_log() {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn,shardwright=info"));
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(io::stdout().is_terminal()).init();
}

/// Resolves on SIGTERM or SIGINT.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    // Each stream takes two sockets of the gateway, and each waiting request one of the operator.
    rlimit::increase_nofile_limit(u64::MAX)?;
    let listener = shardwright_protocol::listen(address).and_then(TcpListener::from_std);
    let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    Ok(listener)
}
