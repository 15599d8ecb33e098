//! Keeps the current plan if it is still valid, and otherwise makes a new one.

use kube::Api;
use shardwright_crds::{InspectedSource, Plan};

use super::Reconciler;
use crate::build::Inspection;
use crate::claim::Claim;
use crate::digest::{OPERATOR_DIGEST, digest};
use crate::history::template_of;
use crate::inspect::job;
use crate::inspect::remote::RemoteFetch;
use crate::planning::PlanInput;
use crate::pods::ModelPod;
use crate::reason::{Reason, Unplanned};
use crate::source::{Clients, ConfigAccess, FetchConfig, FetchedConfig, needs_job};
use crate::{planning, references, status};

impl Reconciler<'_> {
    pub(super) async fn choose_plan(&mut self) -> Result<Plan, Unplanned> {
        let earlier_fetch = self.state.fetch.take().map(|fetch| *fetch);
        let (client, namespace) = (&self.context.client, self.observed.namespace());
        self.claim = Claim::get(self.source.claim(), self.spec.most_replicas(), client, namespace).await?;
        if self.unedited_plan().is_none() {
            let running = self.history.running.as_ref().and_then(template_of).and_then(|template| template.spec);
            references::check(self.spec, running.as_ref(), client, namespace).await?;
        }
        if let Some(plan) = self.reusable_plan().cloned()
            && self.still_holds(&plan)
        {
            return Ok(plan);
        }
        if let Some(known) = self.facts.known_source(&self.plan_input()) {
            let plan = self.plan_input().plan(known, &self.context.watch.cache().fleet)?;
            if !self.must_download_for(&plan) {
                return Ok(plan);
            }
        }

        let secrets = Api::namespaced(self.context.client.clone(), self.observed.namespace());
        let clients = Clients { hub: self.context.hub.clone(), secrets, env: self.spec.pod.env.clone() };
        let input = self.plan_input();
        let inspected = match self.source.config_access(input.pinned_commit(), input.reads_pooler(), clients) {
            ConfigAccess::Remote(fetch) => match self.fetch_config(fetch, earlier_fetch).await {
                Err(unplanned) if unplanned.cause == needs_job() => self.read_costly_config().await,
                fetched => fetched,
            },
            ConfigAccess::Job => self.read_config_by_job().await,
        };
        let FetchedConfig { commit, config } = inspected.map_err(|unplanned| self.keep_last_failure(unplanned))?;
        let (digest, operator_digest) = (self.plan_input().source_digest(), OPERATOR_DIGEST.clone());
        let source = InspectedSource { digest, commit, config, operator_digest };
        let plan = self.plan_input().plan(&source, &self.context.watch.cache().fleet);
        self.facts.source = Some(source);
        Ok(plan?)
    }

    /// What is left of an unreadable plan is only good for making a new one.
    fn reusable_plan(&self) -> Option<&Plan> {
        PlanInput { current_plan: self.observed.status.plan.as_ref(), ..self.plan_input() }.plan_for_spec()
    }

    /// Whether `plan` can stay. First records what its pods have reported, since that may rule it out.
    fn still_holds(&mut self, plan: &Plan) -> bool {
        let builder = self.builder(plan);
        let template = builder.pod_template(&builder.revision(self.history));
        let pods: Vec<&ModelPod> = self.observed.pods.iter().filter(|pod| pod.is_made_from(&template)).collect();
        for (shortfall, product) in pods.iter().filter_map(|pod| pod.shortfall.zip(plan.gpu_product.as_ref())) {
            planning::learn(&mut self.facts.measurements, product, shortfall);
        }
        if pods.iter().any(|pod| pod.needs_flags) {
            self.facts.legacy_runtime_image = Some(plan.runtime_image.clone());
        }
        let replicas = self.observed.replicas();
        let replicas = Vec::from_iter(replicas.iter().filter(|replica| replica.is_made_from(&template)));
        self.plan_input().can_keep(plan, &self.context.watch.cache().fleet, &replicas)
    }

    /// If so, the source is checked first, so that no pod is replaced by one that an outage or a bad token would stop.
    fn must_download_for(&self, plan: &Plan) -> bool {
        let current_plan = self.observed.status.plan.as_ref();
        current_plan != Some(plan) && self.source.needs_download(plan, current_plan)
    }

    async fn fetch_config(
        &mut self,
        fetch: FetchConfig,
        earlier: Option<RemoteFetch>,
    ) -> Result<FetchedConfig, Unplanned> {
        let input = self.plan_input();
        let wanted = digest(&(&self.spec.model, input.pinned_commit(), input.reads_pooler()));
        let mut remote = RemoteFetch::resume(earlier, wanted);
        let result = remote.poll(&self.source.location(), fetch, self.context.watch.waker(&self.observed.key)).await;
        self.state.fetch = result.is_err().then(|| Box::new(remote));
        result
    }

    /// The source has answered, so what is known of it already is not read again.
    async fn read_costly_config(&self) -> Result<FetchedConfig, Unplanned> {
        match self.facts.known_source(&self.plan_input()).cloned() {
            Some(InspectedSource { commit, config, .. }) => Ok(FetchedConfig { commit, config }),
            None => self.read_config_by_job().await,
        }
    }

    async fn read_config_by_job(&self) -> Result<FetchedConfig, Unplanned> {
        let inspection = Inspection {
            model: &self.observed.metadata,
            spec: self.spec,
            spec_digest: self.plan_input().spec_digest(),
            source: self.source,
            commit: self.plan_input().pinned_commit(),
            reads_pooler: self.plan_input().reads_pooler(),
            claim: self.claim.as_ref(),
            settings: &self.context.settings,
        };
        let key = format!("{}/{}", self.observed.namespace(), inspection.name());
        let live = self.context.watch.cache().owned(&key);
        job::poll(&self.context.client, &inspection, live).await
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
