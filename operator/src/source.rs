//! Reads a model's config.json from the hub: in the background, so that a slow hub holds up no other resource,
//! and seldom, however often the nodes change.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use shardwright_crds::{HuggingFace, SecretKey};
use shardwright_hub::{Error as HubError, Hub, Missing};
use shardwright_planner::ModelConfig;
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use crate::planning::{Reason, Source, Unplanned};

/// How long a reconcile waits for the hub before it reports `Inspecting`, and then how soon it looks again.
const PATIENCE: Duration = Duration::from_secs(1);
const KEEP_ANSWERS: Duration = Duration::from_secs(600);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

type Answer = Result<Source, Unplanned>;

pub struct Sources {
    hub: Hub,
    /// By the resource's uid, so that what one token opened is never shown to another resource.
    lookups: Mutex<HashMap<String, Lookup>>,
}

impl Sources {
    pub fn new(hub: Hub) -> Self {
        Self { hub, lookups: Mutex::default() }
    }

    pub async fn inspect(&self, uid: String, wanted: HuggingFace, secrets: Api<Secret>) -> Answer {
        // A resource has one reconcile at a time, so nothing misses the entry while it is out.
        let earlier = self.lookups.lock().await.remove(&uid).filter(|lookup| lookup.wanted == wanted);
        let mut lookup = earlier.unwrap_or_else(|| Lookup::new(wanted.clone()));
        if lookup.task.is_none() && lookup.expires <= Instant::now() {
            lookup.task = Some(tokio::spawn(read(self.hub.clone(), wanted, secrets)));
        }
        let answer = lookup.latest().await;

        let mut lookups = self.lookups.lock().await;
        lookups.retain(|_, lookup| lookup.expires.elapsed() < KEEP_ANSWERS);
        lookups.insert(uid, lookup);
        answer
    }
}

struct Lookup {
    wanted: HuggingFace,
    /// The last answer stands while `task` fetches the next.
    answer: Answer,
    expires: Instant,
    next_pause: Duration,
    task: Option<JoinHandle<Answer>>,
}

impl Lookup {
    fn new(wanted: HuggingFace) -> Self {
        let answer = Err(Reason::Inspecting.because(format!("Reading config.json of {}.", wanted.repo)));
        Self { wanted, answer, expires: Instant::now(), next_pause: FIRST_PAUSE, task: None }
    }

    async fn latest(&mut self) -> Answer {
        if let Some(task) = &mut self.task
            && let Ok(finished) = tokio::time::timeout(PATIENCE, task).await
        {
            self.task = None;
            self.answer = finished.unwrap_or_else(|error| Err(Reason::SourceUnreachable.because(error)));
            self.expires = Instant::now() + if self.answer.is_ok() { KEEP_ANSWERS } else { self.next_pause };
            self.next_pause = LONGEST_PAUSE.min(self.next_pause * 2);
        }
        let retry_after = Some(PATIENCE.max(self.expires.saturating_duration_since(Instant::now())));
        self.answer.clone().map_err(|unplanned| Unplanned { retry_after, ..unplanned })
    }
}

async fn read(hub: Hub, wanted: HuggingFace, secrets: Api<Secret>) -> Answer {
    let token = match &wanted.token_secret_ref {
        Some(reference) => read_token(&secrets, reference).await?,
        None => None,
    };
    let remedy = token.is_none().then(|| token_remedy(wanted.token_secret_ref.as_ref()));
    let pinned = hub.with_token(token).config(&wanted.repo, &wanted.revision).await;
    let pinned = pinned.map_err(|error| explain(&error, remedy))?;
    let config = ModelConfig::parse(&pinned.json).map_err(|error| Reason::UnsupportedModel.because(error))?;
    Ok(Source { commit: pinned.commit, config })
}

async fn read_token(secrets: &Api<Secret>, reference: &SecretKey) -> Result<Option<String>, Unplanned> {
    let SecretKey { name, key, optional } = reference;
    // Only the API server's own words are passed on: another error could quote the Secret.
    let secret = secrets.get_opt(name).await.map_err(|error| match error {
        kube::Error::Api(status) => Reason::SourceUnreachable.because(status.message),
        _ => Reason::SourceUnreachable.because(format!("Secret {name} could not be fetched.")),
    })?;
    let denied = |problem: String| Reason::ModelAccessDenied.because(format!("Secret {name} {problem}."));
    match secret.map(|secret| secret.data.and_then(|mut data| data.remove(key))) {
        Some(Some(token)) => String::from_utf8(token.0).map(Some).map_err(|_| denied(format!("has no text in {key}"))),
        _ if *optional => Ok(None),
        Some(None) => Err(denied(format!("has no key {key}, which tokenSecretRef names"))),
        None => Err(denied("does not exist, but tokenSecretRef names it".to_owned())),
    }
}

fn token_remedy(reference: Option<&SecretKey>) -> String {
    match reference {
        Some(SecretKey { name, key, .. }) => format!("Put it under the key {key} of Secret {name}."),
        None => "Put it in a Secret, and name that in model.huggingFace.tokenSecretRef.".to_owned(),
    }
}

fn explain(error: &HubError, token_remedy: Option<String>) -> Unplanned {
    let reason = match error {
        HubError::InvalidId { .. } => Reason::InvalidSpec,
        HubError::NotFound { .. } => Reason::ModelNotFound,
        HubError::AdapterOnly { .. } => Reason::UnsupportedModel,
        HubError::AccessDenied { .. } => Reason::ModelAccessDenied,
        _ => Reason::SourceUnreachable,
    };
    let wants_token =
        matches!(error, HubError::AccessDenied { .. } | HubError::NotFound { missing: Missing::Repo, .. });
    match token_remedy.filter(|_| wants_token) {
        Some(remedy) => reason.because(format!("{error}. {remedy}")),
        None => reason.because(error),
    }
}
