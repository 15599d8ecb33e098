//! Accepts connections up to a limit, and stops without failing a request.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderValue, header};
use axum::middleware::map_response;
use axum::response::Response;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;

use crate::limits::{CLIENT_TIMEOUT, HEADER_BYTES, KEEP_ALIVE};
use crate::proxy::Gateway;
use crate::routes::routes;

/// Closing an idle connection fails a request that its client is just sending. So for this long a stopping gateway only
/// says `Connection: close`. httpx, which the SDKs of OpenAI and Anthropic use, gives up an idle connection after 5 s.
const LINGER: Duration = Duration::from_secs(6);
/// How often idle connections are closed while there is no room for a new one.
const EVICTION_INTERVAL: Duration = Duration::from_secs(1);

/// After `stop`, it returns when the last client has its answer.
pub async fn serve(mut listener: TcpListener, gateway: Arc<Gateway>, stop: impl Future) {
    let (stopping, is_stopping) = watch::channel(false);
    let routes = routes(gateway.clone()).layer(map_response(move |mut response: Response| {
        if *is_stopping.borrow() {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        async { response }
    }));
    // Each connection has a receiver. A message closes it once it has no request.
    let close = watch::Sender::new(());
    let room = Arc::new(Semaphore::new(gateway.limits.connections));
    let accept = async {
        loop {
            let (stream, _) = Listener::accept(&mut listener).await;
            let place = loop {
                match tokio::time::timeout(EVICTION_INTERVAL, room.clone().acquire_owned()).await {
                    Ok(place) => break place,
                    Err(_) => close.send_replace(()),
                }
            };
            let (connection, count) =
                (answer(stream, routes.clone(), close.subscribe()), gateway.metrics.connections.clone());
            tokio::spawn(async move {
                count.inc();
                connection.await;
                count.dec();
                drop(place);
            });
        }
    };
    let linger = async {
        stop.await;
        stopping.send_replace(true);
        tokio::select! {
            () = sleep(LINGER) => {}
            () = close.closed() => {}
        }
    };
    tokio::select! {
        () = accept => {}
        () = linger => {}
    }
    drop(listener);
    close.send_replace(());
    close.closed().await;
}

async fn answer(stream: TcpStream, routes: Router, mut close: watch::Receiver<()>) {
    // The kernel then ends a connection whose client has vanished, or has stopped reading.
    let socket = SockRef::from(&stream);
    _ = socket.set_tcp_nodelay(true);
    _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(CLIENT_TIMEOUT).with_interval(CLIENT_TIMEOUT / 3));
    _ = socket.set_tcp_user_timeout(Some(CLIENT_TIMEOUT));

    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(KEEP_ALIVE).max_buf_size(HEADER_BYTES);
    let (routes, has_had_request) = (TowerToHyperService::new(routes), AtomicBool::new(false));
    let service = service_fn(|request| {
        has_had_request.store(true, Relaxed);
        routes.call(request)
    });
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    let never_asks = async {
        sleep(CLIENT_TIMEOUT).await;
        if has_had_request.load(Relaxed) {
            std::future::pending().await
        }
    };
    tokio::select! {
        _ = connection.as_mut() => return,
        () = never_asks => return,
        _ = close.changed() => {}
    }
    // hyper would wait for the rest of a first request, of which one byte may have come.
    if has_had_request.load(Relaxed) {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}
