//! Reads config.json by a Job that runs the operator's image and reports in its termination message.

use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use super::report;
use crate::build::Inspection;
use crate::claim::{Access, Claim};
use crate::owned::{Desired, job_failure};
use crate::pods::{ModelPod, has_finished, termination_message};
use crate::reason::{Cause, Reason, Unplanned};
use crate::source::FetchedConfig;

/// The Job is watched, but its pod is not, so the pod is polled.
const RETRY: Duration = Duration::from_secs(5);

/// Starts the Job unless `job` shows that it exists. A finished Job deletes itself, so a failure is then tried again.
pub async fn poll(client: &Client, inspection: &Inspection<'_>, job: Option<Job>) -> Result<FetchedConfig, Unplanned> {
    let pods = Api::<Pod>::namespaced(client.clone(), inspection.model.namespace.as_deref().unwrap_or_default());
    let report = match job {
        Some(job) => collect(&pods, inspection, &job).await,
        None => Err(start(client, &pods, inspection).await.err().unwrap_or_else(|| in_progress(inspection))),
    };
    report.map_err(|cause| cause.retry_after(RETRY))
}

async fn start(client: &Client, pods: &Api<Pod>, inspection: &Inspection<'_>) -> Result<(), Cause> {
    let node = match inspection.claim {
        Some(claim) if claim.access != Access::AnyNode => required_node(pods, claim).await?,
        _ => None,
    };
    match Desired::new(inspection.job(node), client).create().await {
        Err(kube::Error::Api(refusal)) if refusal.is_already_exists() => Ok(()),
        Err(kube::Error::Api(refusal)) if refusal.is_invalid() => Err(Reason::InvalidSpec.because(refusal.message)),
        written => written.map(drop).map_err(|error| Cause::not_fetched("The Job", error)),
    }
}

/// A ReadWriteOnce claim that is in use can be mounted again only on the same node.
async fn required_node(pods: &Api<Pod>, claim: &Claim) -> Result<Option<String>, Cause> {
    match pod_using(pods, claim).await? {
        Some(pod) if claim.access == Access::OnePod => Err(Reason::SourceUnreachable.because(format!(
            "The claim {} is ReadWriteOncePod, and pod {} has it. Delete that pod's workload, so that it can be read.",
            claim.name,
            pod.name_any()
        ))),
        pod => Ok(pod.and_then(|pod| pod.spec?.node_name)),
    }
}

async fn pod_using(pods: &Api<Pod>, claim: &Claim) -> Result<Option<Pod>, Cause> {
    let mounts_it = |pod: &Pod| {
        let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        volumes.filter_map(|volume| volume.persistent_volume_claim.as_ref()).any(|used| used.claim_name == claim.name)
    };
    let mut page = ListParams::default().fields("spec.nodeName!=").limit(100);
    loop {
        let listed = pods.list(&page).await.map_err(|error| Cause::not_fetched("The pods", error))?;
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        let found = listed.items.into_iter().find(|pod| !has_finished(pod) && mounts_it(pod));
        if found.is_some() || page.continue_token.is_none() {
            return Ok(found);
        }
    }
}

async fn collect(pods: &Api<Pod>, inspection: &Inspection<'_>, job: &Job) -> Result<FetchedConfig, Cause> {
    let of_job = ListParams::default().labels(&format!("batch.kubernetes.io/job-name={}", inspection.name()));
    let pods = pods.list(&of_job).await.map_err(|error| Cause::not_fetched("The Job's pod", error))?.items;
    if let Some(report) = pods.iter().find_map(|pod| report::parse(termination_message(pod)?)) {
        let remedy = |cause: Cause| match inspection.source.is_costly_to_inspect() {
            true => {
                cause.reason.because(format!("{} To try again now, delete Job {}.", cause.message, inspection.name()))
            }
            false => cause,
        };
        return report.map_err(remedy);
    }
    let stuck =
        pods.iter().map(ModelPod::from).find_map(|pod| pod.failure.map(|cause| cause.message).or(pod.unschedulable));
    Err(match stuck.as_deref().or_else(|| job_failure(job)) {
        Some(why) => {
            Reason::SourceUnreachable.because(format!("Job {} cannot read the model: {why}", inspection.name()))
        }
        None => in_progress(inspection),
    })
}

fn in_progress(inspection: &Inspection) -> Cause {
    let place = inspection.claim.map_or(inspection.source.location(), |claim| format!("the claim {}", claim.name));
    Reason::Inspecting.because(format!("A Job is reading config.json from {place}."))
}
