//! What reaches the engine's thread.

use std::sync::mpsc::{Receiver, RecvTimeoutError};

use anyhow::Result;
use shardwright_worker::{Replica, WATCH_INTERVAL};
use tokio::sync::oneshot;

use crate::pooling::{PoolingRequest, PoolingResult};
use crate::request_state::RequestState;
use crate::sequence::SequenceGroup;

/// A request that the model's task cannot serve is dropped, which closes its reply.
pub enum Message {
    Add(Vec<SequenceGroup<RequestState>>),
    Pool(PoolingRequest, oneshot::Sender<PoolingResult>),
    /// A grammar has answered.
    Wake,
    Stop,
}

/// Returns nothing after a while, so that the caller notices clients that have left.
pub fn wait(replica: &Replica, inbox: &Receiver<Message>) -> Result<Option<Message>> {
    match inbox.recv_timeout(WATCH_INTERVAL) {
        Err(RecvTimeoutError::Timeout) => replica.health().map(|()| None),
        received => Ok(Some(received.unwrap_or(Message::Stop))),
    }
}
