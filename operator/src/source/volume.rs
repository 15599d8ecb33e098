//! Reads config.json from a volume, by a Job that runs the operator's image and answers in its termination message.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::time::Duration;

use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use shardwright_planner::ModelConfig;

use super::{Access, Claim, Unplanned, unfetched};
use crate::build::Inspection;
use crate::owned::{Desired, job_failure};
use crate::pods::{ModelPod, has_ended, last_words};
use crate::reason::{Cause, Reason};

/// The Job is watched, but its pod is not.
const RETRY: Duration = Duration::from_secs(5);
const LARGEST_CONFIG: u64 = 4 << 20;
const LARGEST_MESSAGE: usize = 4096;

/// The essentials of config.json, or why there are none.
type Report = Result<String, Cause>;

/// Runs in the Job. Whatever it finds is an answer, so only a failure to answer is an error.
pub fn answer(folder: &Path, termination_log: &Path) -> anyhow::Result<()> {
    let mut message = serde_json::to_string(&read(folder))?;
    if message.len() > LARGEST_MESSAGE {
        let too_long = Reason::UnsupportedModel.because("The fields of config.json that size the model exceed 4 KiB.");
        message = serde_json::to_string(&Report::Err(too_long))?;
    }
    Ok(fs::write(termination_log, message)?)
}

pub fn read(folder: &Path) -> Report {
    let file = folder.join("config.json");
    let mut json = String::new();
    let read = File::open(&file).and_then(|file| file.take(LARGEST_CONFIG + 1).read_to_string(&mut json));
    if read.map_err(|error| unreadable(&file, &error))? as u64 > LARGEST_CONFIG {
        return Err(
            Reason::UnsupportedModel.because(format!("config.json is larger than {} MiB.", LARGEST_CONFIG >> 20))
        );
    }
    ModelConfig::essentials(&json).map_err(|error| Reason::UnsupportedModel.because(error))
}

fn unreadable(file: &Path, error: &io::Error) -> Cause {
    let (reason, remedy) = match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory => (Reason::ModelNotFound, " Check model.volume.path."),
        ErrorKind::PermissionDenied => (Reason::ModelAccessDenied, " User 65532 must be able to read the model."),
        ErrorKind::InvalidData | ErrorKind::IsADirectory => (Reason::UnsupportedModel, ""),
        _ => (Reason::SourceUnreachable, ""),
    };
    reason.because(format!("Cannot read {}: {error}.{remedy}", file.display()))
}

/// Starts the Job unless `job` shows that it exists. An ended Job deletes itself, and so a failure is tried again.
pub async fn inspect(client: &Client, inspection: &Inspection<'_>, job: Option<Job>) -> Result<String, Unplanned> {
    let pods = Api::<Pod>::namespaced(client.clone(), inspection.model.namespace.as_deref().unwrap_or_default());
    let report = match job {
        Some(job) => collect(&pods, inspection, &job).await,
        None => Err(start(client, &pods, inspection).await.err().unwrap_or_else(|| underway(inspection.claim))),
    };
    report.map_err(|cause| cause.for_now(RETRY))
}

async fn start(client: &Client, pods: &Api<Pod>, inspection: &Inspection<'_>) -> Result<(), Cause> {
    let claim = inspection.claim;
    let holder = if claim.access == Access::AnyNode { None } else { holder(pods, claim).await? };
    if let Some(holder) = holder.as_ref().filter(|_| claim.access == Access::OnePod) {
        return Err(Reason::SourceUnreachable.because(format!(
            "The claim {} is ReadWriteOncePod, and pod {} has it. Delete that pod's workload, so that it can be read.",
            claim.name,
            holder.name_any()
        )));
    }
    let node = holder.and_then(|holder| holder.spec?.node_name);
    match Desired::new(inspection.job(node), client).create().await {
        Err(kube::Error::Api(refusal)) if refusal.is_already_exists() => Ok(()),
        Err(kube::Error::Api(refusal)) if refusal.is_invalid() => Err(Reason::InvalidSpec.because(refusal.message)),
        written => written.map(drop).map_err(|error| unfetched("The Job", error)),
    }
}

/// A pod that has the claim mounted, and so decides the only node where it can be mounted again.
async fn holder(pods: &Api<Pod>, claim: &Claim) -> Result<Option<Pod>, Cause> {
    let mounts_it = |pod: &Pod| {
        let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
        volumes.filter_map(|volume| volume.persistent_volume_claim.as_ref()).any(|used| used.claim_name == claim.name)
    };
    let mut page = ListParams::default().fields("spec.nodeName!=").limit(100);
    loop {
        let listed = pods.list(&page).await.map_err(|error| unfetched("The pods", error))?;
        page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
        let found = listed.items.into_iter().find(|pod| !has_ended(pod) && mounts_it(pod));
        if found.is_some() || page.continue_token.is_none() {
            return Ok(found);
        }
    }
}

async fn collect(pods: &Api<Pod>, inspection: &Inspection<'_>, job: &Job) -> Report {
    let of_job = ListParams::default().labels(&format!("batch.kubernetes.io/job-name={}", inspection.name()));
    let pods = pods.list(&of_job).await.map_err(|error| unfetched("The Job's pod", error))?.items;
    if let Some(report) = pods.iter().find_map(|pod| serde_json::from_str(last_words(pod)?).ok()) {
        return report;
    }
    let stuck =
        pods.iter().map(ModelPod::from).find_map(|pod| pod.failure.map(|cause| cause.message).or(pod.unschedulable));
    Err(match stuck.as_deref().or_else(|| job_failure(job)) {
        Some(why) => {
            Reason::SourceUnreachable.because(format!("Job {} cannot read the model: {why}", inspection.name()))
        }
        None => underway(inspection.claim),
    })
}

fn underway(claim: &Claim) -> Cause {
    Reason::Inspecting.because(format!("A Job is reading config.json from the claim {}.", claim.name))
}
