//! Stands before a server, to record requests and to make them fail. It takes one request for each connection.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

pub enum Action {
    Pass,
    /// Closes the connection after so many bytes of the answer.
    CutAfter(u64),
    /// Sends the server this request instead.
    Rewrite(String),
    Answer(String),
}

impl Action {
    /// `status` may be followed by headers.
    pub fn answer(status: &str, body: &str) -> Self {
        Self::Answer(format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len()))
    }
}

#[derive(Default)]
struct Record {
    requests: Mutex<Vec<String>>,
    bytes: AtomicU64,
}

pub struct Proxy {
    pub address: String,
    record: Arc<Record>,
}

impl Proxy {
    /// `decide` gets each request's line and headers.
    pub fn start(server: &str, decide: impl Fn(&str) -> Action + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind((server.split(':').next().unwrap(), 0)).unwrap();
        let proxy = Self { address: listener.local_addr().unwrap().to_string(), record: Arc::default() };
        let shared = Arc::new((server.to_owned(), decide, proxy.record.clone()));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || relay(client, &shared.0, &shared.1, &shared.2));
            }
        });
        proxy
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn requests(&self) -> Vec<String> {
        self.record.requests.lock().unwrap().clone()
    }

    /// Of the server's answers.
    pub fn bytes(&self) -> u64 {
        self.record.bytes.load(Relaxed)
    }
}

fn relay(mut client: TcpStream, server: &str, decide: &dyn Fn(&str) -> Action, record: &Record) -> io::Result<()> {
    let (mut reader, mut request) = (BufReader::new(&client), String::new());
    if !reader.fill_buf()?.first().is_some_and(u8::is_ascii_uppercase) {
        return client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    }
    while reader.read_line(&mut request)? > "\r\n".len() {}
    record.requests.lock().unwrap().push(request.clone());
    let (request, limit) = match decide(&request) {
        Action::Pass => (request, u64::MAX),
        Action::CutAfter(limit) => (request, limit),
        Action::Rewrite(request) => (request, u64::MAX),
        Action::Answer(answer) => return client.write_all(answer.as_bytes()),
    };
    let mut server = TcpStream::connect(server)?;
    server.write_all(request.replacen("\r\n", "\r\nconnection: close\r\n", 1).as_bytes())?;
    let mut answer = Vec::new();
    server.take(limit).read_to_end(&mut answer)?;
    record.bytes.fetch_add(answer.len() as u64, Relaxed);
    client.write_all(&answer)
}
