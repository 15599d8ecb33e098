//! The leader's side of the rendezvous: it admits workers, and keeps them until all have come.
//!
//! A worker that leaves before then is forgotten, so members may start, and start again, in any order.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::sync::{Mutex, MutexGuard, PoisonError};

use socket2::SockRef;

use super::frame;
use super::handshake::CLIENT_TIMEOUT;
use super::identity::Identity;
use super::message::Admission;

pub struct Lobby {
    identity: Identity,
    nodes: u32,
    /// By node rank. None once the group has formed.
    waiting: Mutex<Option<BTreeMap<u32, TcpStream>>>,
}

impl Lobby {
    pub fn new(identity: Identity, nodes: u32) -> Self {
        Self { identity, nodes, waiting: Mutex::new(Some(BTreeMap::new())) }
    }

    pub fn admit(&self, node_rank: u32, identity: &Identity, stream: TcpStream) {
        let (name, mut waiting) = (member_name(node_rank, &stream), self.without_those_who_left());
        // A node that dies closes no connection. Its heartbeats then go unacknowledged, which frees its node rank.
        let _ = SockRef::from(&stream).set_tcp_user_timeout(Some(CLIENT_TIMEOUT));
        let refusal = match (self.identity.difference(identity), &mut *waiting) {
            (Some(difference), _) => difference,
            _ if !(1..self.nodes).contains(&node_rank) => format!("the workers are 1 to {}", self.nodes - 1),
            // If it has restarted, this group is about to fail. It keeps trying, and so joins the next.
            (_, None) => return tracing::debug!("{name} must wait, as the group is whole"),
            (_, Some(waiting)) => match waiting.get(&node_rank) {
                Some(other) => format!("{} has joined already", member_name(node_rank, other)),
                None => {
                    tracing::info!("{name} has joined");
                    waiting.insert(node_rank, stream);
                    return;
                }
            },
        };
        tracing::warn!("refused {name}: {refusal}");
        let _ = frame::write(&stream, &Admission::Refused(refusal));
    }

    /// Shows the workers that the leader lives. Returns false once the group has formed.
    pub fn send_heartbeats(&self) -> bool {
        let mut waiting = self.without_those_who_left();
        waiting.as_mut().map(|all| all.retain(|_, stream| frame::write(stream, &Admission::Waiting).is_ok())).is_some()
    }

    /// All the workers' connections, in order; or else the node ranks that are missing.
    pub fn take(&self) -> Result<Vec<TcpStream>, Vec<u32>> {
        let mut waiting = self.without_those_who_left();
        let missing = Vec::from_iter((1..self.nodes).filter(|rank| !waiting.iter().any(|all| all.contains_key(rank))));
        waiting.take_if(|_| missing.is_empty()).map(|all| all.into_values().collect()).ok_or(missing)
    }

    fn without_those_who_left(&self) -> MutexGuard<'_, Option<BTreeMap<u32, TcpStream>>> {
        let mut waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        for (node_rank, _) in waiting.iter_mut().flat_map(|all| all.extract_if(.., |_, stream| has_left(stream))) {
            tracing::warn!("node rank {node_rank} has left, and may join again");
        }
        waiting
    }
}

pub fn member_name(node_rank: u32, stream: &TcpStream) -> String {
    let address = stream.peer_addr().map(|address| format!(" ({})", address.ip().to_canonical()));
    format!("node rank {node_rank}{}", address.unwrap_or_default())
}

/// A worker that waits sends nothing, so all that could be read is the end of its connection.
fn has_left(stream: &TcpStream) -> bool {
    let peeked = stream.set_nonblocking(true).and_then(|()| stream.peek(&mut [0]));
    let is_quiet = peeked.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock);
    !is_quiet || stream.set_nonblocking(false).is_err()
}
