//! Makes the TCP connections that carry activations: one from each rank to the same rank of the stage before.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Instant;

use anyhow::{Context, Result, bail};

use super::Group;
use super::connection::{Acceptor, connect};
use super::handshake::HandshakeError;
use super::message::Greeting;
use super::rendezvous::{Rendezvous, Side};
use crate::links::Sockets;
use crate::watchdog::WATCH_INTERVAL;

impl Group {
    /// For each of this member's ranks. Every member must call this.
    pub(crate) fn connect_sockets(&self, rendezvous: Rendezvous, shards: usize) -> Result<Vec<Sockets>> {
        let (Rendezvous { key, side }, stage) = (rendezvous, self.node_rank as usize);
        let (own, peer) = self.peers()[0].addresses()?;
        // A worker listens only until it is linked. The leader's port takes these connections too.
        let listener = (stage > 0).then(|| TcpListener::bind((own.ip(), 0))).transpose()?;
        listener.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
        let addresses: Vec<SocketAddr> =
            self.all_gather(listener.as_ref().map_or(Ok(own), TcpListener::local_addr)?)?;
        let acceptor = listener.map(|listener| Acceptor::new(listener, key.clone()));

        let mut sockets = Vec::from_iter((0..shards).map(|_| Sockets::default()));
        for (rank, own) in sockets.iter_mut().enumerate().filter(|_| stage > 0) {
            let address = if stage == 1 { peer } else { addresses[stage - 1] };
            let stream = self.keep_trying(|| {
                connect(address, &key, &Greeting::Link { rank }).inspect_err(|_| std::thread::sleep(WATCH_INTERVAL))
            });
            own.previous = Some(stream.with_context(|| format!("cannot reach node rank {} at {address}", stage - 1))?);
        }
        while stage + 1 < addresses.len() && sockets.iter().any(|own| own.next.is_none()) {
            let accepted = self.keep_trying(|| {
                let accepted = match &side {
                    Side::Leader { links, .. } => links.recv_timeout(WATCH_INTERVAL).ok(),
                    Side::Worker { .. } => acceptor.as_ref().and_then(Acceptor::accept),
                };
                accepted.ok_or(HandshakeError::Io(std::io::ErrorKind::TimedOut.into()))
            });
            match accepted.with_context(|| format!("node rank {} has not connected", stage + 1))? {
                (Greeting::Link { rank }, stream) if rank < shards => sockets[rank].next = Some(stream),
                _ => bail!("a member has connected that is not of the next stage"),
            }
        }
        // A rank may wait long for the stage before. The leader's watchdog tells that from a hang.
        let mut all = sockets.iter().flat_map(|own| own.previous.iter().chain(&own.next));
        all.try_for_each(|stream: &TcpStream| stream.set_read_timeout(None))?;
        Ok(sockets)
    }

    /// Until the stall timeout.
    fn keep_trying<T>(&self, attempt: impl Fn() -> Result<T, HandshakeError>) -> Result<T> {
        let start = Instant::now();
        loop {
            self.watchdog.health()?;
            match attempt() {
                Err(HandshakeError::Io(_)) if start.elapsed() < self.watchdog.stall_timeout => {}
                outcome => return Ok(outcome?),
            }
        }
    }
}
