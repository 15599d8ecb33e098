//! Holds a request while its model has no ready pod.
//!
//! The gateway can neither read an API key nor scale a model. So each waiting request keeps a call to the operator open,
//! with its client's key. The operator checks the key, counts the call as load, and answers if the start fails.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::{HeaderMap, Method, StatusCode};
use futures::future::join_all;
use http_body_util::{BodyExt, Limited};
use shardwright_protocol::{KEY_HEADERS, WAKE_CALL, wake_path};
use tokio::time::{Instant, sleep, timeout};

use crate::client::Client;
use crate::error::Refusal;
use crate::pool::Pool;
use crate::table::Table;

/// The kubelet probes only every 2 s, and its news takes a while to get here.
const PROBE_INTERVAL: Duration = Duration::from_millis(50);
const RETRY_OPERATOR: Duration = Duration::from_millis(250);
/// Twice what a standby takes to become the leader.
const OPERATOR_PATIENCE: Duration = Duration::from_secs(30);
const MAX_CAUSE_BYTES: usize = 4096;

pub struct Waiter<'a> {
    pub client: &'a Client,
    pub table: &'a Table,
    pub pool: &'a Pool,
    /// As the request gave it.
    pub model: &'a str,
    pub headers: &'a HeaderMap,
}

impl Waiter<'_> {
    /// Until a pod is ready, or it is known that none will be.
    pub async fn wait(&self) -> Result<(), Refusal> {
        tokio::select! {
            biased;
            () = self.pool.ready() => Ok(()),
            refusal = self.keep_awake() => Err(refusal),
            never = self.probe() => match never {},
        }
    }

    async fn probe(&self) -> Infallible {
        let _turn = self.pool.prober.lock().await;
        loop {
            sleep(PROBE_INTERVAL).await;
            let pods = self.pool.all();
            join_all(pods.iter().map(async |pod| self.pool.observe(pod, self.client.is_ready(pod.address).await)))
                .await;
        }
    }

    async fn keep_awake(&self) -> Refusal {
        let mut heard_at = Instant::now();
        while heard_at.elapsed() < OPERATOR_PATIENCE {
            for operator in self.table.operators() {
                loop {
                    match timeout(WAKE_CALL + WAKE_CALL / 2, self.call(operator)).await {
                        Ok(Some(Ok(()))) => heard_at = Instant::now(),
                        Ok(Some(Err(refusal))) => return refusal,
                        Ok(None) | Err(_) => break,
                    }
                }
            }
            sleep(RETRY_OPERATOR).await;
        }
        Refusal::unavailable(self.model, "The operator, which would start one, does not answer the gateway.")
    }

    /// `None` if this replica of the operator is a standby, or has gone.
    async fn call(&self, operator: std::net::SocketAddr) -> Option<Result<(), Refusal>> {
        let keys = KEY_HEADERS.into_iter().filter_map(|name| Some((name.clone(), self.headers.get(name)?.clone())));
        let route = (Method::POST, &*wake_path(&self.pool.key));
        let answer = self.client.send(operator, route, keys.collect(), Bytes::new()).await.ok()?;
        match answer.status() {
            StatusCode::NO_CONTENT => Some(Ok(())),
            StatusCode::UNAUTHORIZED => Some(Err(Refusal::wrong_key())),
            StatusCode::CONFLICT => {
                let cause = Limited::new(answer.into_body(), MAX_CAUSE_BYTES).collect().await.ok()?.to_bytes();
                Some(Err(Refusal::unavailable(self.model, &String::from_utf8_lossy(&cause))))
            }
            _ => None,
        }
    }
}
