//! A client's socket. It times out when the client stops reading, and notices when it has left.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{Sleep, sleep};

use super::memory::SocketMemory;

/// What the kernel may hold of a reply that the client is slow to read. It counts against the pod's memory too.
const UNSENT_BYTES: u32 = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// The connection is new, or a request has begun to arrive.
    AwaitingHeaders,
    Answering,
    KeptAlive,
}

pub struct Socket {
    stream: TcpStream,
    client_timeout: Duration,
    /// A timer that runs while writes to the socket are blocked.
    stalled: Option<Pin<Box<Sleep>>>,
    phase: watch::Sender<Phase>,
    memory: SocketMemory,
}

impl Socket {
    pub fn new(stream: TcpStream, client_timeout: Duration, phase: watch::Sender<Phase>, memory: SocketMemory) -> Self {
        // Turn off Nagle's algorithm, which would delay each streamed token until the last was acknowledged.
        let _ = stream.set_nodelay(true);
        let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT_BYTES);
        Self { stream, client_timeout, stalled: None, phase, memory }
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let (Self { stream, phase, memory, .. }, before) = (&mut *self, buffer.filled().len());
        ready!(Pin::new(stream).poll_read(context, buffer))?;
        if *phase.borrow() == Phase::KeptAlive {
            phase.send_replace(Phase::AwaitingHeaders);
        }
        Poll::Ready(memory.after_read(buffer.filled().len() - before))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let Self { stream, client_timeout, stalled, memory, .. } = &mut *self;
        memory.before_write(bytes.len())?;
        if let Poll::Ready(written) = Pin::new(stream).poll_write(context, bytes) {
            *stalled = None;
            return Poll::Ready(written);
        }
        ready!(stalled.get_or_insert_with(|| Box::pin(sleep(*client_timeout))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        // hyper stops watching for a disconnect if any byte has followed the request, but it flushes whenever it wakes.
        if *self.phase.borrow() == Phase::Answering
            && let Poll::Ready(Ok(0) | Err(_)) = self.stream.poll_peek(context, &mut ReadBuf::new(&mut [0]))
        {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
