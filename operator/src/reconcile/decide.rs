//! Keeps the plan in force if it can, and otherwise makes another.

use kube::Api;
use shardwright_crds::{InspectedSource, Plan};

use super::Pass;
use crate::build::Inspection;
use crate::digest::digest;
use crate::inspect::job;
use crate::inspect::remote::RemoteFetch;
use crate::planning;
use crate::pods::ModelPod;
use crate::reason::{Reason, Unplanned};
use crate::source::{Clients, ConfigAccess, FetchConfig, FetchedConfig};
use crate::status;

impl Pass<'_> {
    pub(super) async fn decide(&mut self) -> Result<Plan, Unplanned> {
        let earlier_fetch = self.notes.fetch.take().map(|fetch| *fetch);
        if let Some(plan) = self.unedited_plan().cloned()
            && self.still_holds(&plan)
        {
            return Ok(plan);
        }
        let source_digest = self.subject().source_digest();
        if let Some(known) = self.knowledge.source.as_ref().filter(|known| known.digest == source_digest) {
            let plan = self.subject().plan(known, &self.context.watch.picture().fleet)?;
            if !self.must_download_for(&plan) {
                return Ok(plan);
            }
        }

        let secrets = Api::namespaced(self.context.client.clone(), self.observed.namespace());
        let clients = Clients { hub: self.context.hub.clone(), secrets };
        let inspected = match self.source.config_access(self.subject().pinned_commit(), clients) {
            ConfigAccess::Remote(fetch) => self.fetch_config(fetch, earlier_fetch).await,
            ConfigAccess::Mounted => self.read_config_by_job().await,
        };
        let FetchedConfig { commit, config } = inspected.map_err(|unplanned| self.steadied(unplanned))?;
        let source = InspectedSource { digest: source_digest, commit, config };
        let plan = self.subject().plan(&source, &self.context.watch.picture().fleet);
        self.knowledge.source = Some(source);
        Ok(plan?)
    }

    /// Also takes in what the plan's pods have reported.
    fn still_holds(&mut self, plan: &Plan) -> bool {
        let template = self.blueprint(plan).pod_template();
        let pods: Vec<&ModelPod> = self.observed.pods.iter().filter(|pod| pod.is_made_from(&template)).collect();
        for (shortfall, product) in pods.iter().filter_map(|pod| pod.shortfall.zip(plan.gpu_product.as_ref())) {
            planning::learn(&mut self.knowledge.measurements, product, shortfall);
        }
        self.needs_flags = pods.iter().any(|pod| pod.needs_flags);
        self.subject().keeps(plan, &self.context.watch.picture().fleet, &pods)
    }

    /// If so, the source is checked first, so that no pod is replaced by one that an outage or a bad token would stop.
    fn must_download_for(&self, plan: &Plan) -> bool {
        let in_force = self.observed.status.plan.as_ref();
        in_force != Some(plan) && self.source.needs_download(plan, in_force)
    }

    async fn fetch_config(
        &mut self,
        fetch: FetchConfig,
        earlier: Option<RemoteFetch>,
    ) -> Result<FetchedConfig, Unplanned> {
        let mut remote = RemoteFetch::resume(earlier, digest(&(&self.spec.model, self.subject().pinned_commit())));
        let (watch, key) = (self.context.watch.clone(), self.observed.key.clone());
        let result = remote.poll(&self.source.location(), fetch, move || watch.wake(key)).await;
        self.notes.fetch = result.is_err().then(|| Box::new(remote));
        result
    }

    async fn read_config_by_job(&self) -> Result<FetchedConfig, Unplanned> {
        let inspection = Inspection {
            model: &self.observed.metadata,
            spec: self.spec,
            spec_digest: self.subject().spec_digest(),
            source: self.source,
            claim: self.claim.as_ref(),
            settings: &self.context.settings,
        };
        let key = format!("{}/{}", self.observed.namespace(), inspection.name());
        let live = self.context.watch.picture().owned(&key);
        Ok(FetchedConfig { commit: None, config: job::poll(&self.context.client, &inspection, live).await? })
    }

    /// What the source last answered stands while it is asked again, so that the status does not flicker.
    fn steadied(&self, unplanned: Unplanned) -> Unplanned {
        use Reason::{Inspecting, ModelAccessDenied, ModelNotFound, SourceUnreachable, UnsupportedModel};
        match (unplanned.cause.reason, status::standing_verdict(self.observed)) {
            (Inspecting, Some(cause))
                if matches!(cause.reason, ModelNotFound | ModelAccessDenied | UnsupportedModel | SourceUnreachable) =>
            {
                Unplanned { cause, ..unplanned }
            }
            _ => unplanned,
        }
    }
}
