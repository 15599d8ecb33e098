//! Makes the TCP connections that carry activations: one from each rank to the same rank of the stage before.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::Group;
use super::connection::{accept, connect};
use super::message::Greeting;
use super::rendezvous::{AcceptedLinks, Rendezvous, Side};
use crate::links::Sockets;
use crate::watchdog::WATCH_INTERVAL;

impl Group {
    /// For each of this member's ranks. Every member must call this.
    pub(crate) fn connect_sockets(&self, rendezvous: Rendezvous, shards: usize) -> Result<Vec<Sockets>> {
        let (Rendezvous { key, side }, stage) = (rendezvous, self.node_rank as usize);
        let (own, leader) = self.peers()[0].addresses()?;
        let (address, accepted) = match side {
            // The leader's port takes these connections too.
            Side::Leader { links, .. } => (leader, links),
            Side::Worker { .. } => {
                let (listener, (sender, links)) = (TcpListener::bind((own.ip(), 0))?, mpsc::channel());
                let address = listener.local_addr()?;
                accept(listener, key.clone(), move |greeting, stream| {
                    if let Greeting::Link { rank } = greeting {
                        let _ = sender.send((rank, stream));
                    }
                })?;
                (address, links)
            }
        };
        let addresses: Vec<SocketAddr> = self.all_gather(address)?;
        let mut sockets = Vec::from_iter((0..shards).map(|_| Sockets::default()));
        for (rank, own) in sockets.iter_mut().enumerate().filter(|_| stage > 0) {
            let address = if stage == 1 { leader } else { addresses[stage - 1] };
            let stream = connect(address, &key, &Greeting::Link { rank });
            own.previous = Some(without_timeout(
                stream.with_context(|| format!("cannot reach node rank {} at {address}", stage - 1))?,
            )?);
        }
        if stage + 1 < addresses.len() {
            self.await_next_stage(&accepted, &mut sockets)?;
        }
        Ok(sockets)
    }

    fn await_next_stage(&self, accepted: &AcceptedLinks, sockets: &mut [Sockets]) -> Result<()> {
        let start = Instant::now();
        while sockets.iter().any(|own| own.next.is_none()) {
            self.watchdog.health()?;
            ensure!(
                start.elapsed() < self.watchdog.stall_timeout,
                "node rank {} has not connected",
                self.node_rank + 1
            );
            if let Ok((rank, stream)) = accepted.recv_timeout(WATCH_INTERVAL) {
                sockets.get_mut(rank).context("the next stage has more ranks")?.next = Some(without_timeout(stream)?);
            }
        }
        Ok(())
    }
}

/// A rank may wait long for the stage before. The leader's watchdog tells that from a hang.
fn without_timeout(stream: TcpStream) -> Result<TcpStream> {
    stream.set_read_timeout(None)?;
    Ok(stream)
}
