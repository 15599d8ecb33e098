//! Making and accepting connections between members. None is handed on before its handshake has passed.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::frame;
use super::handshake::{self, CLIENT_TIMEOUT, GroupKey, HandshakeError};
use super::message::{Greeting, MAX_GREETING_BYTES};

/// So many threads accept connections, which bounds what strangers can tie up. Further ones wait in the backlog.
const ACCEPTORS: usize = 32;
/// When there is no connection to accept, or no file descriptor for it.
const ACCEPT_DELAY: Duration = Duration::from_millis(20);
/// Strangers must not be able to flood the log.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

pub fn connect(address: SocketAddr, key: &GroupKey, greeting: &Greeting) -> Result<TcpStream, HandshakeError> {
    let stream = TcpStream::connect_timeout(&address, CLIENT_TIMEOUT)?;
    handshake::as_client(&stream, key)?;
    frame::write(&stream, greeting)?;
    Ok(stream)
}

pub struct Acceptor {
    listener: TcpListener,
    key: GroupKey,
    warned: Mutex<Option<Instant>>,
}

impl Acceptor {
    pub fn new(listener: TcpListener, key: GroupKey) -> Self {
        Self { listener, key, warned: Mutex::new(None) }
    }

    /// None for a stranger, and if a listener that does not block has no connection.
    pub fn accept(&self) -> Option<(Greeting, TcpStream)> {
        let (stream, address) = self.listener.accept().inspect_err(|_| std::thread::sleep(ACCEPT_DELAY)).ok()?;
        let greeting = handshake::as_server(&stream, &self.key).and_then(|()| {
            stream.set_read_timeout(Some(CLIENT_TIMEOUT))?;
            Ok(frame::read(&stream, MAX_GREETING_BYTES)?)
        });
        match greeting {
            Ok(greeting) => return Some((greeting, stream)),
            // A TCP probe ends with an error of the socket.
            Err(error) if !matches!(error, HandshakeError::Io(_)) && self.may_warn() => {
                tracing::warn!("refused a connection from {}: {error}", address.ip().to_canonical());
            }
            Err(error) => tracing::debug!("refused a connection from {address}: {error}"),
        }
        None
    }

    /// Calls `greeted` for each member that connects, as long as the process lives.
    pub fn spawn(self, greeted: impl Fn(Greeting, TcpStream) + Send + Sync + 'static) -> Result<()> {
        self.listener.set_nonblocking(false)?;
        let shared = Arc::new((self, greeted));
        for _ in 0..ACCEPTORS {
            let shared = shared.clone();
            std::thread::Builder::new().name("group-accept".into()).spawn(move || {
                let (acceptor, greeted) = &*shared;
                std::iter::repeat_with(|| acceptor.accept())
                    .flatten()
                    .for_each(|(greeting, stream)| greeted(greeting, stream));
            })?;
        }
        Ok(())
    }

    fn may_warn(&self) -> bool {
        let mut warned = self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        let is_due = warned.is_none_or(|warned| warned.elapsed() > WARNING_INTERVAL);
        if is_due {
            *warned = Some(Instant::now());
        }
        is_due
    }
}
