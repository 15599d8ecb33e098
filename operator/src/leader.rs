//! Leader election by a Lease, with client-go's timing. No node's clock is compared with another's.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::health::Health;

/// A lease that has not changed for this long, by our own clock, may be taken.
const LEASE_DURATION: Duration = Duration::from_secs(15);
/// A leader that has not renewed for this long stops, well before another could start.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_secs(2);

pub struct Election {
    leases: Api<Lease>,
    name: String,
    identity: String,
    /// The version of the lease that was last seen, and since when.
    seen: (Option<String>, Instant),
    renewed: Instant,
}

impl Election {
    /// The lease is in the client's own namespace.
    pub fn new(client: Client, name: String, identity: String) -> Self {
        let now = Instant::now();
        Self { leases: Api::default_namespaced(client), name, identity, seen: (None, now), renewed: now }
    }

    pub async fn acquire(&mut self, health: &Health) {
        loop {
            let attempt = self.attempt(Instant::now() + RENEW_DEADLINE).await;
            health.set_ready(attempt.is_some());
            if attempt == Some(true) {
                tracing::info!("{} leads", self.identity);
                return health.set_leading();
            }
            sleep(RETRY_PERIOD).await;
        }
    }

    /// Returns when the lease is lost.
    pub async fn keep_renewing(&mut self) -> anyhow::Error {
        loop {
            sleep(RETRY_PERIOD).await;
            let deadline = self.renewed + RENEW_DEADLINE;
            if Instant::now() >= deadline || self.attempt(deadline).await == Some(false) {
                return anyhow::anyhow!("lost the lease {}; stopping, so that only one operator acts", self.name);
            }
        }
    }

    /// Lets a standby take over at once. If this fails, the standby waits for the lease to expire.
    pub async fn release(&self) {
        let release = async {
            let mut lease = self.leases.get(&self.name).await?;
            if lease.spec.get_or_insert_default().holder_identity.take_if(|holder| *holder == self.identity).is_some() {
                self.leases.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            kube::Result::<()>::Ok(())
        };
        _ = timeout(RETRY_PERIOD, release).await;
    }

    /// Whether the lease is ours; `None` if the API server did not answer in time.
    async fn attempt(&mut self, deadline: Instant) -> Option<bool> {
        let started = Instant::now();
        let answer = timeout_at(deadline, self.acquire_or_renew()).await.ok()?;
        let is_ours =
            answer.inspect_err(|error| tracing::warn!("cannot claim the lease {}: {error}", self.name)).ok()?;
        if is_ours {
            self.renewed = started;
        }
        Some(is_ours)
    }

    /// If two replicas write at once, the API server refuses one, by its resourceVersion.
    async fn acquire_or_renew(&mut self) -> kube::Result<bool> {
        let existing = self.leases.get_opt(&self.name).await?;
        let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
        let mut lease = existing.unwrap_or(Lease { metadata, spec: None });
        if self.seen.0 != lease.metadata.resource_version {
            self.seen = (lease.metadata.resource_version.clone(), Instant::now());
        }
        let (spec, now) = (lease.spec.get_or_insert_default(), Some(MicroTime(Timestamp::now())));
        match spec.holder_identity.as_deref() {
            Some(holder) if holder == self.identity => {}
            Some(holder) if !holder.is_empty() && self.seen.1.elapsed() < LEASE_DURATION => return Ok(false),
            _ => (spec.holder_identity, spec.acquire_time) = (Some(self.identity.clone()), now.clone()),
        }
        (spec.renew_time, spec.lease_duration_seconds) = (now, Some(LEASE_DURATION.as_secs() as i32));
        match lease.metadata.resource_version {
            Some(_) => self.leases.replace(&self.name, &PostParams::default(), &lease).await?,
            None => self.leases.create(&PostParams::default(), &lease).await?,
        };
        Ok(true)
    }
}
