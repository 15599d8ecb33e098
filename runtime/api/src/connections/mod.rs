//! Accepts connections, and closes those that send nothing.

mod memory;
mod socket;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use http_body_util::BodyExt;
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
}

/// After `stop`, it returns once the responses that have begun are complete.
pub async fn serve(mut listener: TcpListener, server: Arc<Server>, stop: impl Future) {
    let (routes, client_timeout) = (routes(server.clone()), server.client_timeout);
    let connections =
        Arc::new(Connections { routes, client_timeout, total_bytes: Arc::default(), evict: Notify::new() });
    let (shutdown, budgets) = (GracefulShutdown::new(), [server.memory.clone(), MemoryBudget::new(SPARE_BYTES)]);
    let accept = async {
        loop {
            let (stream, _) = Listener::accept(&mut listener).await;
            let memory = loop {
                match budgets.iter().find_map(|budget| SocketMemory::new(budget, &connections.total_bytes)) {
                    Some(memory) => break memory,
                    None => sleep(GRACE / 10).await,
                }
            };
            tokio::spawn(connections.clone().answer(stream, memory, shutdown.watcher()));
        }
    };
    tokio::select! {
        () = accept => {}
        () = connections.make_room(&server.memory) => {}
        () = server.trim_heap() => {}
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

    async fn answer(self: Arc<Self>, stream: TcpStream, memory: SocketMemory, shutdown: Watcher) {
        let (phase, phases) = watch::channel(Phase::AwaitingHeaders);
        let socket = TokioIo::new(Socket::new(stream, self.client_timeout, phase.clone(), memory));
        let routes = TowerToHyperService::new(self.routes.clone());
        let service = service_fn(move |request| {
            let (answering, response) = (Answering::begin(phase.clone()), routes.call(request));
            // The body's closure owns the guard, so that the phase lasts until the body is dropped.
            let hold = move |error| (error, &answering).0;
            async move { response.await.map(|response| response.map(|body| body.map_err(hold))) }
        });
        // hyper's own timeout for headers would also run between the requests of a keep-alive connection.
        let mut builder = http1::Builder::new();
        builder.header_read_timeout(None).max_buf_size(limits::HEADER_BYTES);
        tokio::select! {
            _ = shutdown.watch(builder.serve_connection(socket, service)) => {}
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
