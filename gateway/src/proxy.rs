//! Sends a request to a pod of its model, and to another if that one fails before the client has got anything.

use axum::body::{Body, Bytes};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use axum::response::Response;
use http_body_util::BodyExt;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use crate::balancer::Balancer;
use crate::body::BodyMemory;
use crate::client::{Client, SendError};
use crate::error::Refusal;
use crate::limits::Limits;
use crate::metrics::Metrics;
use crate::pool::Pool;
use crate::request::Destination;
use crate::table::Table;
use crate::wake::Waiter;

/// The most pods that get one request, since it may be what makes them fail.
const DELIVERIES: usize = 3;
/// The most tries, with those that made no connection.
const ATTEMPTS: usize = 8;
/// What another pod may answer better. The 404 is for a name that a rollout or a new adapter has not yet brought to all.
const RETRIED: [StatusCode; 3] =
    [StatusCode::NOT_FOUND, StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE];
/// Those of RFC 9110, section 7.6.1, and what has no meaning once the body has been read.
const HOP_BY_HOP: [HeaderName; 8] = [
    header::CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    header::PROXY_AUTHORIZATION,
    header::TE,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
    header::EXPECT,
];

pub struct Gateway {
    pub table: Table,
    pub(crate) limits: Limits,
    pub(crate) metrics: Metrics,
    pub(crate) body_memory: BodyMemory,
    pub(crate) waiting: Semaphore,
    balancer: Balancer,
    client: Client,
}

impl Gateway {
    pub fn new(limits: Limits) -> prometheus::Result<Self> {
        Ok(Self {
            table: Table::new(limits),
            limits,
            metrics: Metrics::new()?,
            body_memory: BodyMemory::new(limits.body_memory_bytes),
            waiting: Semaphore::new(limits.waiting),
            balancer: Balancer::default(),
            client: Client::default(),
        })
    }

    pub(crate) async fn forward(
        &self,
        pool: &Pool,
        destination: &Destination,
        mut request: Parts,
        body: Bytes,
    ) -> Result<Response, Refusal> {
        let memory = pool.body_memory.try_acquire_many(body.len() as u32);
        let _memory =
            memory.map_err(|_| Refusal::overloaded("the gateway has no memory for more requests to this model"))?;
        drop_hop_by_hop(&mut request.headers);
        // The client sets both anew. A mesh's sidecar would route by the host that was asked for.
        request.headers.remove(header::CONTENT_LENGTH);
        request.headers.remove(header::HOST);
        let deadline = Instant::now() + self.limits.wait;
        let (mut tried, mut attempts, mut deliveries) = (Vec::new(), 0, 0);
        let (mut declined, mut failure) = (None, String::new());
        while attempts < ATTEMPTS && deliveries < DELIVERIES {
            let Some(lease) = pool.choose(&self.balancer, destination.prefix.as_ref(), &tried) else {
                if declined.is_some() {
                    break;
                }
                // Boxed, or every request would have the size of one that waits.
                Box::pin(self.hold(pool, &destination.model, &request.headers, deadline)).await?;
                tried.clear();
                continue;
            };
            let (pod, route) = (lease.0.clone(), (request.method.clone(), request.uri.path()));
            self.metrics.retries.inc_by((attempts > 0).into());
            attempts += 1;
            tried.push(pod.address);
            match self.client.send(pod.address, route, request.headers.clone(), body.clone()).await {
                // It is starting or draining, which Kubernetes has yet to say.
                Ok(answer)
                    if answer.status() == StatusCode::SERVICE_UNAVAILABLE
                        && !self.client.is_ready(pod.address).await =>
                {
                    failure = "it is not ready".to_owned();
                }
                Ok(mut answer) => {
                    drop_hop_by_hop(answer.headers_mut());
                    // The closure owns the lease, so the request counts until its body is dropped.
                    let answer = answer.map(|body| Body::new(body.map_err(move |error| (error, &lease).0)));
                    if !RETRIED.contains(&answer.status()) {
                        return Ok(answer);
                    }
                    (declined, deliveries) = (Some(answer), deliveries + 1);
                    continue;
                }
                Err(SendError { may_have_arrived, cause }) => {
                    (failure, deliveries) = (cause, deliveries + usize::from(may_have_arrived));
                }
            }
            tracing::debug!("{}: {}: {failure}", pool.key, pod.address);
            pool.observe(&pod, false);
        }
        let problem = format!("no pod of `{}` answered, in {attempts} tries: {failure}", destination.model);
        declined.ok_or_else(|| Refusal::new(StatusCode::BAD_GATEWAY, problem))
    }

    async fn hold(&self, pool: &Pool, model: &str, headers: &HeaderMap, deadline: Instant) -> Result<(), Refusal> {
        let _of_model = match pool.places.try_acquire() {
            Err(_) if pool.places.is_closed() => return Err(Refusal::unknown_model(model)),
            places => places.map_err(|_| Refusal::overloaded("too many requests wait for this model to start"))?,
        };
        let _of_all = self
            .waiting
            .try_acquire()
            .map_err(|_| Refusal::overloaded("too many requests wait for models to start"))?;
        let (waiter, began) =
            (Waiter { client: &self.client, table: &self.table, pool, model, headers }, Instant::now());
        let too_long = |_| Refusal::unavailable(model, &format!("None became ready within {:?}.", self.limits.wait));
        timeout_at(deadline, waiter.wait()).await.map_err(too_long)??;
        self.metrics.wait_time.observe(began.elapsed().as_secs_f64());
        Ok(())
    }
}

fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|names| names.to_str().ok());
    let listed = Vec::from_iter(listed.flat_map(|names| names.split(',')).filter_map(|name| name.trim().parse().ok()));
    for name in listed.iter().chain(&HOP_BY_HOP) {
        headers.remove::<&HeaderName>(name);
    }
}
