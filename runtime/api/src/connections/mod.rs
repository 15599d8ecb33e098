//! Accepts connections, closes those that send nothing, and has a drain wait for the others.

mod memory;
mod socket;
mod unread_body;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderValue, Request, header};
use axum::serve::Listener;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use shardwright_engine::MemoryBudget;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use self::memory::SocketMemory;
use self::socket::{Phase, Socket};
use self::unread_body::SharedBody;
use crate::drain::{Drain, DrainGuard, LINGER, TooLate};
use crate::limits;
use crate::routes::routes;
use crate::server::Server;

/// Connections fall back on this when the budget refuses them, so that requests cannot keep the probes out.
const SPARE_BYTES: usize = 4 << 20;
/// A connection that has waited this long for a request may be closed to make room.
const GRACE: Duration = Duration::from_secs(1);

struct Connections {
    routes: Router,
    client_timeout: Duration,
    /// What all of them have reserved.
    total_bytes: Arc<AtomicUsize>,
    /// Closes those that are waiting for a request.
    evict: Notify,
    drain: Drain,
}

/// After `stop`, it returns once the responses that have begun are complete.
pub async fn serve(mut listener: TcpListener, server: Arc<Server>, stop: impl Future) {
    let (routes, client_timeout, drain) = (routes(server.clone()), server.client_timeout, server.drain.clone());
    let connections =
        Arc::new(Connections { routes, client_timeout, total_bytes: Arc::default(), evict: Notify::new(), drain });
    let (shutdown, budgets) = (GracefulShutdown::new(), [server.memory.clone(), MemoryBudget::new(SPARE_BYTES)]);
    let accept = async {
        loop {
            let (stream, _) = Listener::accept(&mut listener).await;
            let guard = server.drain.takes_connections().then(|| server.drain.guard());
            let memory = loop {
                match budgets.iter().find_map(|budget| SocketMemory::new(budget, &connections.total_bytes)) {
                    Some(memory) => break memory,
                    None => sleep(GRACE / 10).await,
                }
            };
            tokio::spawn(connections.clone().answer(stream, memory, guard, shutdown.watcher()));
        }
    };
    tokio::select! {
        () = accept => {}
        () = connections.make_room(&server.memory) => {}
        () = server.trim_heap() => {}
        () = server.api_keys.reload() => {}
        _ = stop => {}
    }
    drop(listener);
    shutdown.shutdown().await;
}

impl Connections {
    /// Closes idle connections when memory runs short, since they could keep every request out. Never returns.
    async fn make_room(&self, budget: &MemoryBudget) {
        loop {
            budget.exhausted().await;
            if self.total_bytes.load(Ordering::Relaxed) > budget.capacity() / 16 {
                self.evict.notify_waiters();
            }
        }
    }

    /// A connection without a `guard` came too late for the drain to wait for it.
    async fn answer(
        self: Arc<Self>,
        stream: TcpStream,
        memory: SocketMemory,
        guard: Option<DrainGuard>,
        shutdown: Watcher,
    ) {
        let (phase, phases) = watch::channel(Phase::AwaitingHeaders);
        let socket = TokioIo::new(Socket::new(stream, self.client_timeout, phase.clone(), memory));
        let routes = TowerToHyperService::new(self.routes.clone());
        let (drain, client_timeout, is_too_late) = (&self.drain, self.client_timeout, guard.is_none());
        let service = service_fn(move |mut request: Request<Incoming>| {
            if is_too_late {
                request.extensions_mut().insert(TooLate);
            }
            let request = request.map(SharedBody::new);
            let body = request.body().clone();
            let guards = (Answering::begin(phase.clone()), (!is_too_late).then(|| drain.guard()));
            // The body's closure owns the guards, so that they last until the body is dropped.
            let (hold, response) = (move |error| (error, &guards).0, routes.call(request));
            async move {
                let Ok(mut response) = response.await;
                let has_ended = body.discard(response.status(), client_timeout).await;
                if !has_ended || drain.has_begun() {
                    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(response.map(|body| body.map_err(hold)))
            }
        });
        // hyper's own timeout for headers would also run between the requests of a keep-alive connection.
        let mut builder = http1::Builder::new();
        builder.header_read_timeout(None).max_buf_size(limits::HEADER_BYTES);
        tokio::select! {
            _ = shutdown.watch(builder.serve_connection(socket, service)) => {}
            () = linger(guard, phases.clone()) => {}
            () = self.timed_out(phases) => {}
        }
    }

    async fn timed_out(&self, mut phases: watch::Receiver<Phase>) {
        loop {
            let limit = match *phases.borrow_and_update() {
                Phase::AwaitingHeaders => Some(self.client_timeout),
                Phase::Answering => None,
                Phase::KeptAlive => Some(self.client_timeout.max(limits::KEEP_ALIVE)),
            };
            let evicted = async {
                sleep(GRACE).await;
                self.evict.notified().await;
            };
            tokio::select! {
                biased;
                Ok(()) = phases.changed() => {}
                () = sleep(limit.unwrap_or_default()), if limit.is_some() => return,
                () = evicted, if limit.is_some() => return,
                else => return,
            }
        }
    }
}

/// Holds up the drain until the connection has been idle for [`LINGER`] of it. Never returns: the connection stays
/// open for as long as others keep the server running.
async fn linger(guard: Option<DrainGuard>, mut phases: watch::Receiver<Phase>) {
    if let Some(mut guard) = guard {
        guard.begun().await;
        // A stream that began before the drain has no `Connection: close`, so its client may send another request.
        let _ = phases.wait_for(|phase| *phase != Phase::Answering).await;
        sleep(LINGER).await;
    }
    std::future::pending().await
}

/// Lasts from a request's headers to the end of its response.
struct Answering(watch::Sender<Phase>);

impl Answering {
    fn begin(phase: watch::Sender<Phase>) -> Self {
        phase.send_replace(Phase::Answering);
        Self(phase)
    }
}

impl Drop for Answering {
    fn drop(&mut self) {
        self.0.send_replace(Phase::KeptAlive);
    }
}
