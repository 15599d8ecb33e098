//! `shardwright serve`: open the port, start up, serve, drain.

use std::io;
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use shardwright_protocol::{check_plan_version, listen};
use tokio::net::{TcpListener, lookup_host};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use crate::cli::{ServeArgs, Sizing};
use crate::logging;
use crate::start::{Started, off_the_runtime, start};
use shardwright_api::{Server, Service};
use shardwright_engine::{Failure, allocator};
use shardwright_worker::group::Group;
use shardwright_worker::startup::Fallback;
use shardwright_worker::{Phase, Replica};

/// How long the last responses get to reach their clients.
const FLUSH: Duration = Duration::from_secs(2);

pub async fn run(mut arguments: ServeArgs) -> Result<()> {
    arguments.plan_version.map(check_plan_version).transpose()?;
    if let Some(json) = &arguments.plan {
        arguments.sizing = Sizing::new(&json.parse()?);
    }
    let mut stop = StopSignals::new()?;
    // A container may start with a limit of 1024, and a full queue would then leave no socket for the probes.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!("cannot raise the limit on open files, which caps the number of clients: {error}");
    }
    let listener = match arguments.http_port() {
        Some(port) => Some(
            bind(&arguments.host, port).await.with_context(|| format!("cannot listen on {}:{port}", arguments.host))?,
        ),
        None => None,
    };
    let address = listener.as_ref().map(TcpListener::local_addr).transpose()?;
    address.inspect(|address| tracing::info!("listening on http://{address}"));

    let server = Arc::new(Server::new(arguments.api_config())?);
    let (close, closed) = oneshot::channel::<()>();
    logging::count_dropped_lines(server.metrics.dropped_log_lines.clone());
    let answering = listener.map(|listener| tokio::spawn(shardwright_api::serve(listener, server.clone(), closed)));

    let (stall_timeout, from_worker) =
        (Duration::from_secs(arguments.stall_timeout.get().into()), stop.from_worker.clone());
    let group = Arc::new(Group::new(arguments.nodes.node_rank, stall_timeout, move || from_worker.notify_one()));
    let outcome = serve(Arc::new(arguments), &server, &group, &mut stop).await;
    if let Err(error) = &outcome
        && let Some(fallback) = error.downcast_ref::<Fallback>()
    {
        tracing::warn!("restarting with {}, because {error:#}", fallback.setting());
        return Err(restart(*fallback, address.map(|address| address.port())))
            .with_context(|| format!("{error:#}, and the restart failed"));
    }
    server.status.enter(Phase::Stopped);
    let outcome = off_the_runtime(move || outcome.map_err(|error| group.fail(error))).await;
    drop(close);
    if let Some(answering) = answering {
        let _ = timeout(FLUSH, answering).await;
    }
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
fn restart(fallback: Fallback, port: Option<u16>) -> io::Error {
    let mut words: Vec<_> = std::env::args_os().collect();
    let end_of_flags = words.iter().position(|word| word == "--").unwrap_or(words.len());
    words.splice(end_of_flags..end_of_flags, port.map(|port| format!("--port={port}").into()));
    let mut command = std::process::Command::new("/proc/self/exe");
    match fallback {
        Fallback::Set { variable, value } => _ = command.env(variable, value),
        Fallback::Copy => words.insert(end_of_flags, "--collective=copy".into()),
    }
    logging::flush();
    command.arg0(&words[0]).args(&words[1..]).exec()
}

async fn serve(arguments: Arc<ServeArgs>, server: &Server, group: &Arc<Group>, stop: &mut StopSignals) -> Result<()> {
    let drain_timeout = Duration::from_secs(arguments.drain_timeout.into());
    let started = tokio::select! {
        started = start(arguments, group.clone(), server.status.clone(), server.metrics.clone(), server.adapters.clone()) => started?,
        () = stop.next() => return Ok(()),
    };
    // From here on, the loader's memory belongs to requests.
    allocator::trim();
    match started {
        Started::Leader(service, failure) => {
            lead(server, *service, failure, stop, drain_timeout).await.map(|()| group.stop())
        }
        Started::Worker(replica) => follow(server, group, replica, stop, drain_timeout).await,
    }
}

async fn lead(
    server: &Server,
    service: Service,
    mut engine_failure: Failure,
    stop: &mut StopSignals,
    drain_timeout: Duration,
) -> Result<()> {
    let engine = &server.set_service(service).engine;
    server.status.enter(Phase::Ready);
    let drain = async {
        // All members may get their signal at once, so a worker's does not count as a second.
        let (from_worker, mut has_signal) = (stop.from_worker.clone(), false);
        tokio::select! {
            () = stop.next() => has_signal = true,
            () = from_worker.notified() => {}
        }
        let second_signal = async {
            if !has_signal {
                stop.next().await;
            }
            stop.next().await;
        };
        tokio::select! {
            drained = timeout(drain_timeout, server.drain()) => {
                drained.unwrap_or_else(|_| tracing::warn!("clients are still connected after --drain-timeout"));
            }
            () = second_signal => tracing::warn!("a second signal cuts the drain short"),
        }
        engine.stop();
    };
    tokio::select! {
        failure = &mut engine_failure => Err(failure.context("the engine has stopped")?),
        () = drain => Ok(()),
    }
}

/// A worker that is told to stop goes on until its leader has drained.
async fn follow(
    server: &Server,
    group: &Arc<Group>,
    replica: Replica,
    stop: &mut StopSignals,
    drain_timeout: Duration,
) -> Result<()> {
    server.status.enter(Phase::Ready);
    let follower = group.clone();
    let drain = async {
        stop.next().await;
        server.status.enter(Phase::Draining);
        group.ask_to_drain();
        match timeout(drain_timeout + FLUSH, stop.next()).await {
            Ok(()) => tracing::warn!("a second signal cuts the drain short"),
            Err(_) => tracing::warn!("the leader still serves after --drain-timeout"),
        }
    };
    tokio::select! {
        followed = off_the_runtime(move || follower.follow(&replica)) => followed,
        () = drain => Ok(()),
    }
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
    /// A worker has had one of those.
    from_worker: Arc<Notify>,
}

impl StopSignals {
    fn new() -> io::Result<Self> {
        let (terminate, interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        Ok(Self { terminate, interrupt, from_worker: Arc::default() })
    }

    async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
