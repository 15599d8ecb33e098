//! Accepts connections, and closes those that send nothing.

mod socket;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use shardwright_engine::Reservation;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use self::socket::{Phase, Socket};
use crate::limits;
use crate::routes::routes;
use crate::server::Server;

/// A connection's task and its smallest buffers.
const CONNECTION_BYTES: usize = 24 << 10;
/// A connection that has waited this long for a request may be closed to make room.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Connections {
    routes: Router,
    client_timeout: Duration,
    /// Signalled when a new connection finds no memory.
    shortage: Arc<Notify>,
}

/// After `stop`, it returns once the responses that have begun are complete.
pub async fn serve(mut listener: TcpListener, server: Arc<Server>, stop: impl Future) {
    let connections =
        Connections { routes: routes(server.clone()), client_timeout: server.client_timeout, shortage: Arc::default() };
    let shutdown = GracefulShutdown::new();
    let accept = async {
        loop {
            let ((stream, _), memory) = (Listener::accept(&mut listener).await, server.memory.reservation());
            // It counts as running, so that requests cannot leave the probes without memory.
            while memory.start(0).and_then(|()| memory.grow(CONNECTION_BYTES)).is_err() {
                connections.shortage.notify_waiters();
                sleep(GRACE / 10).await;
            }
            tokio::spawn(connections.clone().answer(stream, memory, shutdown.watcher()));
        }
    };
    tokio::select! {
        () = accept => {}
        () = server.trim_heap() => {}
        _ = stop => {}
    }
    drop(listener);
    shutdown.shutdown().await;
}

impl Connections {
    async fn answer(self, stream: TcpStream, memory: Reservation, shutdown: Watcher) {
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
            let evicted = pin!(async {
                sleep(GRACE).await;
                self.shortage.notified().await;
            });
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
