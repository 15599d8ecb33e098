//! Keeps the plan in force if it can, and otherwise makes another.

use kube::Api;
use shardwright_crds::{HuggingFace, InspectedSource, Plan};

use super::Pass;
use crate::build::Inspection;
use crate::planning;
use crate::pods::ModelPod;
use crate::reason::Reason;
use crate::source::hub::Lookup;
use crate::source::{Unplanned, volume};
use crate::status;

impl Pass<'_> {
    pub(super) async fn decide(&mut self) -> Result<Plan, Unplanned> {
        let earlier_lookup = self.notes.lookup.take();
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

        let inspected = match self.spec.model.hugging_face.clone() {
            Some(wanted) => self.ask_hub(wanted, earlier_lookup.map(|lookup| *lookup)).await,
            None => self.read_volume().await.map(|config| (None, config)),
        };
        let (commit, config) = inspected.map_err(|unplanned| self.steadied(unplanned))?;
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

    /// If so, the hub is asked first: no pod is given up for one that an outage or an expired token would stop.
    fn must_download_for(&self, plan: &Plan) -> bool {
        let Some(hub) = &self.spec.model.hugging_face else { return false };
        let in_force = self.observed.status.plan.as_ref();
        let is_cached = hub.cache.is_some() && in_force.is_some_and(|in_force| in_force.commit == plan.commit);
        in_force != Some(plan) && !is_cached
    }

    async fn ask_hub(
        &mut self,
        mut wanted: HuggingFace,
        earlier: Option<Lookup>,
    ) -> Result<(Option<String>, String), Unplanned> {
        if let Some(commit) = self.subject().pinned_commit() {
            commit.clone_into(&mut wanted.revision);
        }
        let secrets = Api::namespaced(self.context.client.clone(), self.observed.namespace());
        let (watch, key) = (self.context.watch.clone(), self.observed.key.clone());
        let mut lookup = Lookup::resume(earlier, wanted);
        let answer = lookup.poll(&self.context.hub, secrets, move || watch.wake(key)).await;
        self.notes.lookup = answer.is_err().then(|| Box::new(lookup));
        answer.map(|pinned| (Some(pinned.commit), pinned.json))
    }

    async fn read_volume(&self) -> Result<String, Unplanned> {
        let Some((volume, claim)) = self.spec.model.volume.as_ref().zip(self.claim.as_ref()) else {
            return Err(Reason::InvalidSpec.because("model names no source.").into());
        };
        let (model, spec_digest) = (&self.observed.metadata, self.subject().spec_digest());
        let inspection =
            Inspection { model, spec: &self.spec, spec_digest, volume, claim, settings: &self.context.settings };
        let key = format!("{}/{}", self.observed.namespace(), inspection.name());
        let job = self.context.watch.picture().owned(&key);
        volume::inspect(&self.context.client, &inspection, job).await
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
