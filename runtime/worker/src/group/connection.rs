//! Making and accepting connections between members. None is handed on before its handshake has passed.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::frame;
use super::handshake::{self, GroupKey, HandshakeError};
use super::message::{Greeting, MAX_GREETING_BYTES};

/// So many threads accept connections, which bounds what strangers can tie up. Further ones wait in the backlog.
const ACCEPTORS: usize = 32;
/// After an error such as a lack of file descriptors.
const ACCEPT_DELAY: Duration = Duration::from_millis(100);

pub fn connect(address: SocketAddr, key: &GroupKey, greeting: &Greeting) -> Result<TcpStream, HandshakeError> {
    let stream = TcpStream::connect_timeout(&address, handshake::TIMEOUT)?;
    handshake::as_client(&stream, key)?;
    frame::write(&stream, greeting)?;
    Ok(stream)
}

/// Calls `greeted` for each member that connects, as long as the process lives.
pub fn accept(
    listener: TcpListener,
    key: GroupKey,
    greeted: impl Fn(Greeting, TcpStream) + Send + Sync + 'static,
) -> Result<()> {
    listener.set_nonblocking(false)?;
    let accept_one = Arc::new(move || {
        let Ok((stream, address)) = listener.accept() else { return std::thread::sleep(ACCEPT_DELAY) };
        match handshake::as_server(&stream, &key).and_then(|()| Ok(frame::read(&stream, MAX_GREETING_BYTES)?)) {
            Ok(greeting) => greeted(greeting, stream),
            // A TCP probe ends so.
            Err(HandshakeError::Io(error)) => tracing::debug!("a connection from {address} has ended: {error}"),
            Err(error) => tracing::warn!("refused a connection from {}: {error}", address.ip().to_canonical()),
        }
    });
    for _ in 0..ACCEPTORS {
        let accept_one = accept_one.clone();
        std::thread::Builder::new().name("group-accept".into()).spawn(move || {
            loop {
                accept_one();
            }
        })?;
    }
    Ok(())
}
