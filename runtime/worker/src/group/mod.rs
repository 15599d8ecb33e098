//! A group: the processes of one replica, with a pipeline stage on each node.
//!
//! Node rank 0 is the leader, which has a connection to each worker. Each member starts its own ranks, and the members
//! all-gather what they must agree on. Then the workers carry out the leader's commands. A group never changes: when a
//! member fails, all exit, and whatever started them starts them again.

mod connection;
mod frame;
mod handshake;
mod identity;
mod lobby;
mod message;
mod peer;
mod rendezvous;
mod sockets;

use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use anyhow::{Result, bail};
use ciborium::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;
use shardwright_planner::{Plan, Shortfall};

pub use self::handshake::GroupKey;
pub use self::identity::Identity;
use self::message::Message;
use self::peer::{OnDrain, Peer};
pub use self::rendezvous::{MasterAddress, Rendezvous};
use crate::executor::Executor;
use crate::fault::Fault;
use crate::replica::Replica;
use crate::watchdog::{WATCH_INTERVAL, Watchdog};

/// One member's view of its group. On a single node it is alone in that, and all that it tells the others does nothing.
pub struct Group {
    pub node_rank: u32,
    pub(crate) watchdog: Arc<Watchdog>,
    on_drain: OnDrain,
    /// The workers in order, or the leader. Set when the group has formed.
    peers: OnceLock<Vec<Arc<Peer>>>,
}

impl Group {
    /// `on_drain` is called on the leader when a worker [asks for that](Self::ask_to_drain).
    pub fn new(node_rank: u32, stall_timeout: Duration, on_drain: impl Fn() + Send + Sync + 'static) -> Self {
        let watchdog = Arc::new(Watchdog::new(stall_timeout));
        Self { node_rank, watchdog, on_drain: Arc::new(on_drain), peers: OnceLock::new() }
    }

    pub fn is_leader(&self) -> bool {
        self.node_rank == 0
    }

    /// Waits for all members, and returns the leader's plan.
    pub(crate) fn form(&self, rendezvous: &Rendezvous, plan: Plan) -> Result<Plan> {
        let (plan, streams) = rendezvous.meet(plan, || self.watchdog.health())?;
        let start = |(node_rank, stream)| {
            Peer::start(node_rank, plan.shards() as usize, stream, &self.watchdog, self.on_drain.clone())
        };
        let peers = (u32::from(self.is_leader())..).zip(streams).map(start).collect::<Result<_>>()?;
        self.peers.get_or_init(|| peers);
        tracing::info!("the group of {} nodes has formed", plan.nodes());
        Ok(plan)
    }

    /// Returns every member's value, by node rank, once all have called this. It waits as long as they live.
    pub(crate) fn all_gather<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        let gathered = |peer: &Arc<Peer>| match self.receive(peer)? {
            Message::Gathered(value) => Ok(value),
            _ => bail!("{} is at another point of the start", peer.name),
        };
        let all = match self.peers() {
            [] => return Ok(vec![own]),
            [leader] if !self.is_leader() => {
                leader.send(&Message::Gathered(Value::serialized(&own)?))?;
                gathered(leader)?
            }
            workers => {
                let parts = [Ok(Value::serialized(&own)?)].into_iter().chain(workers.iter().map(gathered));
                let all = Value::Array(parts.collect::<Result<_>>()?);
                self.tell_all(&Message::Gathered(all.clone()))?;
                all
            }
        };
        Ok(all.deserialized()?)
    }

    /// On the leader: all ranks of the group, of which `own` are the first stage.
    pub(crate) fn pipeline(&self, own: &Replica) -> Replica {
        own.followed_by(self.peers().iter().map(|worker| (worker.name.as_str(), worker.clone() as Arc<dyn Executor>)))
    }

    /// On the leader: ends the workers' first [`follow`](Self::follow).
    pub(crate) fn end_warmup(&self) -> Result<()> {
        self.tell_all(&Message::WarmedUp)
    }

    /// On a worker: has its ranks carry out the leader's commands, until the warmup is over or the leader has stopped.
    pub fn follow(&self, own: &Replica) -> Result<()> {
        let [leader] = self.peers() else { bail!("only a worker follows") };
        let ((replies, answered), answerer) = (mpsc::channel(), leader.clone());
        let watchdog = self.watchdog.clone();
        std::thread::Builder::new().name("group-reply".into()).spawn(move || {
            if let Err(error) =
                answered.iter().try_for_each(|(rank, reply)| answerer.send(&Message::Reply { rank, reply }))
            {
                watchdog.report(Fault::own(format!("cannot answer the leader: {error}")));
            }
        })?;
        loop {
            match self.receive(leader)? {
                Message::Command(command) => own.relay(command, replies.clone())?,
                Message::WarmedUp | Message::Stop => return Ok(()),
                _ => bail!("{} is at another point of the start", leader.name),
            }
        }
    }

    /// On a worker: the group stops as one, so the leader must first finish its requests.
    pub fn ask_to_drain(&self) {
        let _ = self.tell_all(&Message::Drain);
    }

    /// On the leader, once it has drained.
    pub fn stop(&self) {
        let _ = self.tell_all(&Message::Stop);
    }

    /// Tells the others why this member exits, and returns the cause, with a [`Fault`] if it is another member's.
    pub fn fail(&self, error: anyhow::Error) -> anyhow::Error {
        if self.peers().is_empty() {
            return error;
        }
        // A neighbour that dies also breaks the links to it. Only the leader's connection to it says who is at fault.
        std::thread::sleep(WATCH_INTERVAL);
        let is_known = |fault: &anyhow::Error| format!("{error:#}").contains(&fault.to_string());
        let error = self.watchdog.health().err().filter(|fault| !is_known(fault)).unwrap_or(error);
        // What this member has measured of its GPUs must not pass for another's.
        let message = Shortfall::split(&format!("{error:#}")).0.to_owned();
        let fault = match error.downcast_ref::<Fault>().and_then(|fault| fault.node_rank) {
            None => Fault {
                node_rank: Some(self.node_rank),
                message: format!("node rank {} failed: {message}", self.node_rank),
            },
            node_rank => Fault { node_rank, message },
        };
        let _ = self.tell_all(&Message::Failed(fault));
        error
    }

    fn peers(&self) -> &[Arc<Peer>] {
        self.peers.get().map_or(&[], Vec::as_slice)
    }

    fn tell_all(&self, message: &Message) -> Result<()> {
        self.peers().iter().try_for_each(|peer| peer.send(message))
    }

    fn receive(&self, peer: &Peer) -> Result<Message> {
        loop {
            self.watchdog.health()?;
            if let Some(message) = peer.receive(WATCH_INTERVAL) {
                return Ok(message);
            }
        }
    }
}
