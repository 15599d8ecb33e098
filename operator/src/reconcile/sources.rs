//! Reads the config of the model, and that of its draft model. One read can take many reconciles.

use kube::Api;
use shardwright_crds::{InspectedSource, Plan};

use super::Reconciler;
use super::state::{Checkpoint, Reads};
use crate::build::Inspection;
use crate::digest::{OPERATOR_DIGEST, digest};
use crate::inspect::job;
use crate::inspect::remote::RemoteFetch;
use crate::reason::{Reason, Unplanned};
use crate::source::{Clients, ConfigAccess, FetchedConfig, Reading, about_draft, needs_job};
use crate::status;

impl Reconciler<'_> {
    pub(super) fn known(&self, checkpoint: Checkpoint) -> Option<&InspectedSource> {
        match checkpoint {
            Checkpoint::Model => self.facts.known_source(&self.plan_input()),
            Checkpoint::Draft => self.facts.known_draft(&self.plan_input()),
        }
    }

    /// If so, the source is checked first, so that no pod is replaced by one that an outage or a bad token would stop.
    pub(super) fn must_download_for(&self, checkpoint: Checkpoint, plan: &Plan) -> bool {
        let current_plan = self.observed.status.plan.as_ref();
        current_plan != Some(plan)
            && match checkpoint {
                Checkpoint::Model => self.source.needs_download(plan, current_plan),
                Checkpoint::Draft => self.plan_input().draft().is_some_and(|it| it.needs_download(plan, current_plan)),
            }
    }

    /// Adds what it reads to the facts. Until it succeeds, `reads` is kept for the next reconcile.
    pub(super) async fn read(&mut self, checkpoint: Checkpoint, reads: &mut Reads) -> Result<(), Unplanned> {
        let (input, draft) = (self.plan_input(), self.plan_input().draft().filter(|_| checkpoint == Checkpoint::Draft));
        if checkpoint == Checkpoint::Draft && draft.is_none() {
            return Ok(());
        }
        let users_env = draft.map_or_else(|| self.spec.pod.env.clone(), |draft| draft.users_env());
        let of_model = Inspection {
            model: &self.observed.metadata,
            spec: self.spec,
            spec_digest: input.spec_digest(),
            source: self.source,
            commit: input.pinned_commit(),
            reading: input.reading(),
            users_env: &users_env,
            claim: input.claim,
            settings: &self.context.settings,
        };
        let (inspection, source_digest) = match draft {
            None => (of_model, input.source_digest()),
            Some(draft) => {
                let (source, commit, claim) = (draft.source, input.pinned_draft_commit(), input.draft_claim);
                (Inspection { source, commit, claim, reading: Reading::DRAFT, ..of_model }, draft.digest(input.replan))
            }
        };
        let wanted = digest(&(draft.map_or(&self.spec.model, |it| it.fields), inspection.commit, inspection.reading));
        match self.fetch(&inspection, self.known(checkpoint), wanted, &mut reads.fetch).await {
            Ok(FetchedConfig { commit, config }) => {
                let operator_digest = OPERATOR_DIGEST.clone();
                let inspected = Some(InspectedSource { digest: source_digest, commit, config, operator_digest });
                match checkpoint {
                    Checkpoint::Model => self.facts.source = inspected,
                    Checkpoint::Draft => self.facts.draft_source = inspected,
                }
                reads.done.push(checkpoint);
                Ok(())
            }
            Err(unplanned) => {
                let unplanned = if draft.is_some() { unplanned.map_cause(about_draft) } else { unplanned };
                self.state.reads = Some(Box::new(std::mem::take(reads)));
                Err(self.keep_last_failure(unplanned))
            }
        }
    }

    /// `wanted` identifies what is fetched, and `attempts` are those so far.
    async fn fetch(
        &self,
        inspection: &Inspection<'_>,
        known: Option<&InspectedSource>,
        wanted: String,
        attempts: &mut Option<RemoteFetch>,
    ) -> Result<FetchedConfig, Unplanned> {
        let (earlier, &Inspection { source, commit, reading, users_env, .. }) = (attempts.take(), inspection);
        let secrets = Api::namespaced(self.context.client.clone(), self.observed.namespace());
        let clients = Clients { hub: self.context.hub.clone(), secrets, env: users_env.to_vec() };
        if let ConfigAccess::Remote(fetch) = source.config_access(commit, reading, clients) {
            let mut remote = RemoteFetch::resume(earlier, wanted);
            let result = remote.poll(&source.location(), fetch, self.context.watch.waker(&self.observed.key)).await;
            *attempts = result.is_err().then_some(remote);
            if !result.as_ref().is_err_and(|unplanned| unplanned.cause == needs_job()) {
                return result;
            }
            // The source has answered, so what is known of it already is not read again.
            if let Some(InspectedSource { commit, config, .. }) = known.cloned() {
                return Ok(FetchedConfig { commit, config });
            }
        }
        let key = format!("{}/{}", self.observed.namespace(), inspection.name());
        let live = self.context.watch.cache().owned(&key);
        job::poll(&self.context.client, inspection, live).await
    }

    /// While a source that failed is read again, the status keeps that failure instead of flapping to `Inspecting`.
    fn keep_last_failure(&self, unplanned: Unplanned) -> Unplanned {
        use Reason::{
            Inspecting, ModelAccessDenied, ModelNotFound, SourceChanged, SourceUnreachable, UnsupportedModel,
        };
        match (unplanned.cause.reason, status::last_verdict(self.observed)) {
            (Inspecting, Some(cause))
                if matches!(
                    cause.reason,
                    ModelNotFound | ModelAccessDenied | UnsupportedModel | SourceUnreachable | SourceChanged
                ) =>
            {
                Unplanned { cause, ..unplanned }
            }
            _ => unplanned,
        }
    }
}
