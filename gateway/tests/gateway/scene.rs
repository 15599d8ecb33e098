//! A gateway that offers the model `llama`, and what stands around it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures::channel::{mpsc, oneshot};
use futures::{FutureExt, StreamExt};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::{Value, json};
use shardwright_gateway::{Endpoint, Gateway, Limits, ModelName, serve};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;

pub const KEY: &str = "ml/llama";
pub const CHAT: &str = "/v1/chat/completions";

pub struct Scene {
    pub gateway: Arc<Gateway>,
    pub address: SocketAddr,
    pub stop: Option<oneshot::Sender<()>>,
    pub server: JoinHandle<()>,
}

pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

/// A pod or an operator.
pub struct Peer {
    pub address: SocketAddr,
    pub is_ready: Arc<Mutex<bool>>,
    /// All but its probes.
    pub requests: Arc<Mutex<Vec<Request<Bytes>>>>,
}

impl Scene {
    pub async fn new(limits: Limits) -> Self {
        let (gateway, listener) = (Arc::new(Gateway::new(limits).unwrap()), listen().await);
        let (address, (stop, stopped)) = (listener.local_addr().unwrap(), oneshot::channel());
        let server = tokio::spawn(serve(listener, gateway.clone(), stopped));
        let scene = Self { gateway, address, stop: Some(stop), server };
        scene.offer(KEY, &["llama"]);
        scene
    }

    pub async fn with_pods(pods: &[SocketAddr]) -> Self {
        let scene = Self::new(Limits::default()).await;
        scene.set_pods(pods, true);
        scene
    }

    pub fn offer(&self, key: &str, names: &[&str]) {
        let names = names.iter().map(|name| ModelName { name: (*name).to_owned(), ..Default::default() });
        self.gateway.table.set_names(key, names.collect());
    }

    pub fn set_pods(&self, pods: &[SocketAddr], is_ready: bool) {
        self.gateway.table.set_endpoints(KEY, pods.iter().map(|&address| Endpoint { address, is_ready }).collect());
    }

    /// It is sent whether or not the result is awaited, and cancelled by `abort`.
    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: Body) -> JoinHandle<Response> {
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = Client::builder(TokioExecutor::new()).build_http().request(request.body(body).unwrap());
        tokio::spawn(response.map(|response| response.unwrap().map(Body::new)))
    }

    pub fn post(&self, path: &str, body: Value) -> JoinHandle<Response> {
        self.send("POST", path, &[], body.to_string().into())
    }

    pub fn chat(&self, system: &str) -> JoinHandle<Response> {
        self.post(CHAT, json!({"model": "llama", "messages": [{"role": "system", "content": system}]}))
    }

    pub async fn get(&self, path: &str) -> Answer {
        answer(self.send("GET", path, &[], Body::empty())).await
    }

    /// A connection on which `text` has been sent.
    pub async fn connect(&self, text: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        stream.write_all(text.as_bytes()).await.unwrap();
        stream
    }
}

pub async fn answer(response: JoinHandle<Response>) -> Answer {
    let (response, body) = soon(response).await.unwrap().into_parts();
    let text = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
    Answer { status: response.status.as_u16(), headers: response.headers, text }
}

impl Answer {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    pub fn assert(&self, status: u16, words: &str) {
        assert!(self.status == status && self.text.contains(words), "{} {}", self.status, self.text);
    }
}

impl Peer {
    pub async fn new<F>(respond: impl Fn(&HeaderMap) -> F + Clone + Send + Sync + 'static) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        let (listener, is_ready, requests) = (listen().await, Arc::new(Mutex::new(true)), Arc::default());
        let peer = Self { address: listener.local_addr().unwrap(), is_ready: is_ready.clone(), requests };
        let requests = peer.requests.clone();
        let probe =
            async move || if *is_ready.lock().unwrap() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        let record = async move |request: Request| {
            let (request, body) = request.into_parts();
            let (body, response) = (to_bytes(body, usize::MAX).await.unwrap(), respond(&request.headers));
            requests.lock().unwrap().push(Request::from_parts(request, body));
            response.await.into_response()
        };
        tokio::spawn(axum::serve(listener, Router::new().route("/readyz", get(probe)).fallback(record)).into_future());
        peer
    }

    pub async fn answering(status: u16, text: &'static str) -> Self {
        Self::new(move |_| async move { (StatusCode::from_u16(status).unwrap(), text) }).await
    }

    /// It begins no answer. Each receiver ends when its request is cancelled.
    pub async fn silent() -> (Self, mpsc::UnboundedReceiver<oneshot::Receiver<()>>) {
        let (calls, receiver) = mpsc::unbounded();
        let respond = move |_: &HeaderMap| {
            let (alive, cancelled) = oneshot::channel::<()>();
            _ = calls.unbounded_send(cancelled);
            std::future::pending::<()>().map(move |()| drop(alive))
        };
        (Self::new(respond).await, receiver)
    }

    /// Each answer is a stream, of what the test puts into its sender.
    pub async fn streaming() -> (Self, mpsc::UnboundedReceiver<mpsc::UnboundedSender<&'static str>>) {
        let (streams, receiver) = mpsc::unbounded();
        let respond = move |_: &HeaderMap| {
            let (sender, chunks) = mpsc::unbounded();
            _ = streams.unbounded_send(sender);
            async { Body::from_stream(chunks.map(Ok::<_, Infallible>)) }
        };
        (Self::new(respond).await, receiver)
    }

    pub fn count(&self) -> usize {
        self.requests.lock().unwrap().len()
    }
}

/// A pod that dies on each request, after writing `last_words`. Also returns how many requests it has had.
pub async fn dying(last_words: &'static str) -> (SocketAddr, Arc<Mutex<usize>>) {
    let (listener, count) = (listen().await, Arc::new(Mutex::new(0)));
    let result = (listener.local_addr().unwrap(), count.clone());
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut request = [0; 4096];
            if stream.read(&mut request).await.is_ok() && request.starts_with(b"POST") {
                *count.lock().unwrap() += 1;
                _ = stream.write_all(last_words.as_bytes()).await;
                tokio::time::sleep(Duration::from_millis(if last_words.is_empty() { 0 } else { 500 })).await;
            }
        }
    });
    result
}

/// A port that refuses connections for as long as the socket lives.
pub fn closed_port() -> (SocketAddr, tokio::net::TcpSocket) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    (socket.local_addr().unwrap(), socket)
}

async fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}

/// Only a failing test waits this long.
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("it took too long")
}

pub async fn until(holds: impl Fn() -> bool) {
    soon(async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    })
    .await;
}
