//! `shardwright serve`: open the port, start up, serve, drain.

use std::io;
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use shardwright_protocol::{check_plan_version, listen};
use tokio::net::{TcpListener, lookup_host};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::cli::{ServeArgs, Sizing};
use crate::logging;
use crate::start::start;
use shardwright_api::Server;
use shardwright_engine::allocator;
use shardwright_worker::startup::Fallback;
use shardwright_worker::{Phase, Status};

/// How long the last responses get to reach their clients.
const FLUSH: Duration = Duration::from_secs(2);

pub async fn run(mut arguments: ServeArgs) -> Result<()> {
    arguments.plan_version.map(check_plan_version).transpose()?;
    if let Some(json) = &arguments.plan {
        arguments.sizing = Sizing::new(&json.parse()?);
    }
    let mut stop =
        StopSignals { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? };
    // A container may start with a limit of 1024, and a full queue would then leave no socket for the probes.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("cannot raise the limit on open files, which caps the number of clients: {error}");
    }
    let (host, port) = (arguments.host.as_str(), arguments.port);
    let listener = bind(host, port).await.with_context(|| format!("cannot listen on {host}:{port}"))?;
    let address = listener.local_addr()?;
    tracing::info!("listening on http://{address}");

    let server = Arc::new(Server::new(arguments.api_config())?);
    let (close, closed) = oneshot::channel::<()>();
    logging::count_dropped_lines(server.metrics.dropped_log_lines.clone());
    let answering = tokio::spawn(shardwright_api::serve(listener, server.clone(), closed));

    let outcome = serve(Arc::new(arguments), &server, &mut stop).await;
    if let Err(error) = &outcome
        && let Some(fallback) = error.downcast_ref::<Fallback>()
    {
        tracing::warn!("restarting with {}, because {error:#}", fallback.setting());
        return Err(restart(*fallback, address.port())).with_context(|| format!("{error:#}, and the restart failed"));
    }
    server.status.enter(Phase::Stopped);
    drop(close);
    let _ = timeout(FLUSH, answering).await;
    outcome
}

/// Listens on the first of the host's addresses that allows it.
async fn bind(host: &str, port: u16) -> io::Result<TcpListener> {
    let mut listener = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in lookup_host((host.trim_matches(['[', ']']), port)).await? {
        listener = listener.or_else(|_| listen(address));
    }
    TcpListener::from_std(listener?)
}

/// Replaces the process, which ends its hung threads and frees the GPUs. Returns only if it cannot.
fn restart(fallback: Fallback, port: u16) -> io::Error {
    let mut words: Vec<_> = std::env::args_os().collect();
    let end_of_flags = words.iter().position(|word| word == "--").unwrap_or(words.len());
    words.insert(end_of_flags, format!("--port={port}").into());
    let mut command = std::process::Command::new("/proc/self/exe");
    match fallback {
        Fallback::Set { variable, value } => _ = command.env(variable, value),
        Fallback::Copy => words.insert(end_of_flags, "--collective=copy".into()),
    }
    logging::flush();
    command.arg0(&words[0]).args(&words[1..]).exec()
}

async fn serve(arguments: Arc<ServeArgs>, server: &Server, stop: &mut StopSignals) -> Result<()> {
    let status: &Arc<Status> = &server.status;
    let (service, mut engine_failure) = tokio::select! {
        started = start(arguments.clone(), status.clone(), server.metrics.clone()) => started?,
        () = stop.next() => return Ok(()),
    };
    let engine = &server.set_service(service).engine;
    // From here on, the loader's memory belongs to requests.
    allocator::trim();
    status.enter(Phase::Ready);

    let drain = async {
        stop.next().await;
        tokio::select! {
            drained = timeout(Duration::from_secs(arguments.drain_timeout.into()), server.drain()) => {
                drained.unwrap_or_else(|_| tracing::warn!("clients are still connected after --drain-timeout"));
            }
            () = stop.next() => tracing::warn!("a second signal cuts the drain short"),
        }
        engine.stop();
    };
    tokio::select! {
        failure = &mut engine_failure => Err(failure.context("the engine has stopped")?),
        () = drain => Ok(()),
    }
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
