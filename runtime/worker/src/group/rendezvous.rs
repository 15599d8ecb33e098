//! How the members of a group find each other: each worker connects to the leader, at `--master-addr`.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use shardwright_planner::Plan;
use shardwright_protocol::listen;

use super::connection::{Acceptor, connect};
use super::frame;
use super::handshake::{CLIENT_TIMEOUT, GroupKey, HandshakeError};
use super::identity::Identity;
use super::lobby::Lobby;
use super::message::{Admission, Greeting};
use super::peer::HEARTBEAT_INTERVAL;

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const LOG_INTERVAL: Duration = Duration::from_secs(15);

/// The leader's host, and the port at which the workers join it.
#[derive(Clone)]
pub struct MasterAddress {
    pub host: String,
    pub port: u16,
}

impl MasterAddress {
    fn bare_host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    /// A pod's own name may not resolve yet when it starts, so a name stands for all addresses.
    fn to_listen_on(&self) -> std::io::Result<SocketAddr> {
        if self.bare_host().parse::<IpAddr>().is_err() && !self.host.eq_ignore_ascii_case("localhost") {
            return Ok((Ipv6Addr::UNSPECIFIED, self.port).into());
        }
        let first = (self.bare_host(), self.port).to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
        first.ok_or(std::io::ErrorKind::AddrNotAvailable.into())
    }
}

/// One member's way into its group.
pub struct Rendezvous {
    pub(super) key: GroupKey,
    pub(super) side: Side,
}

pub(super) enum Side {
    Leader {
        lobby: Arc<Lobby>,
        /// The connections that the next stage has made for activations.
        links: mpsc::Receiver<(Greeting, TcpStream)>,
    },
    Worker {
        master: MasterAddress,
        greeting: Greeting,
    },
}

impl Rendezvous {
    /// The leader starts to admit workers at once. A worker does nothing yet.
    pub fn open(node_rank: u32, nodes: u32, master: MasterAddress, key: GroupKey, identity: Identity) -> Result<Self> {
        if node_rank > 0 {
            return Ok(Self { key, side: Side::Worker { master, greeting: Greeting::Join { node_rank, identity } } });
        }
        let listener = master.to_listen_on().and_then(listen);
        let listener =
            listener.with_context(|| format!("cannot listen for workers on {}:{}", master.host, master.port))?;
        tracing::info!("workers join at {}", listener.local_addr()?);

        let (lobby, (accepted, links)) = (Arc::new(Lobby::new(identity, nodes)), mpsc::channel());
        let (door, beating) = (lobby.clone(), lobby.clone());
        Acceptor::new(listener, key.clone()).spawn(move |greeting, stream| match greeting {
            Greeting::Join { node_rank, identity } => door.admit(node_rank, &identity, stream),
            link @ Greeting::Link { .. } => drop(accepted.send((link, stream))),
        })?;
        std::thread::Builder::new().name("group-lobby".into()).spawn(move || {
            while beating.send_heartbeats() {
                std::thread::sleep(HEARTBEAT_INTERVAL);
            }
        })?;
        Ok(Self { key, side: Side::Leader { lobby, links } })
    }

    /// Waits until all members are there, however long that takes, or until `health` fails. Returns the leader's plan,
    /// and the connection to each worker, or to the leader.
    pub(super) fn meet(&self, plan: Plan, health: impl Fn() -> Result<()>) -> Result<(Plan, Vec<TcpStream>)> {
        let (plan, mut logged) = (Arc::new(plan), None::<Instant>);
        loop {
            let awaited = match &self.side {
                Side::Leader { lobby, .. } => match lobby.take() {
                    Ok(workers) => {
                        // One that has just left is noticed by its silence.
                        workers.iter().for_each(|worker| drop(frame::write(worker, &Admission::Welcome(plan.clone()))));
                        return Ok((Arc::unwrap_or_clone(plan), workers));
                    }
                    Err(missing) => format!("node ranks {missing:?} to join"),
                },
                Side::Worker { master, greeting } => match join(master, &self.key, greeting) {
                    Ok(joined) => return joined.map(|(plan, leader)| (plan, vec![leader])),
                    Err(error) => format!("the leader at {}:{} ({error})", master.host, master.port),
                },
            };
            if logged.is_none_or(|logged| logged.elapsed() > LOG_INTERVAL) {
                tracing::info!("waiting for {awaited}");
                logged = Some(Instant::now());
            }
            health()?;
            std::thread::sleep(RETRY_INTERVAL);
        }
    }
}

/// The outer error is worth another try, and the inner one is not.
fn join(master: &MasterAddress, key: &GroupKey, greeting: &Greeting) -> std::io::Result<Result<(Plan, TcpStream)>> {
    let mut connected = Err(HandshakeError::Io(std::io::ErrorKind::AddrNotAvailable.into()));
    for address in (master.bare_host(), master.port).to_socket_addrs()? {
        if let Err(HandshakeError::Io(_)) = connected {
            connected = connect(address, key, greeting);
        }
    }
    let stream = match connected {
        Ok(stream) => stream,
        Err(HandshakeError::Io(error)) => return Err(error),
        Err(error) => return Ok(Err(anyhow!("cannot join the leader at {}:{}: {error}", master.host, master.port))),
    };
    stream.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    loop {
        match frame::read(&stream, frame::MAX_BYTES) {
            Ok(Admission::Waiting) => {}
            Ok(Admission::Welcome(plan)) => return Ok(Ok((Arc::unwrap_or_clone(plan), stream))),
            Ok(Admission::Refused(why)) => return Ok(Err(anyhow!("the leader refused this member: {why}"))),
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                return Ok(Err(anyhow!("the leader runs another version, whose answer cannot be read: {error}")));
            }
            Err(error) => return Err(error),
        }
    }
}
