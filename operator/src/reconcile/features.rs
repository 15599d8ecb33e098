//! What a reconcile does for `adapters`, `scaling` and `gateway`, and what the status says of them.

use kube::Api;
use shardwright_crds::Plan;

use super::{Context, Reconciler};
use crate::adapters::{self, ListInput};
use crate::scaling::Scaler;
use crate::status::{Features, Outcome};

impl Reconciler<'_> {
    pub(super) async fn sync_adapters(&mut self, plan: Option<&Plan>) -> kube::Result<()> {
        let running = self.history.running.as_ref().map(|revision| &revision.plan);
        if plan.into_iter().chain(running).all(|plan| plan.lora.is_none()) {
            self.state.adapters = None;
            return Ok(());
        }
        let Context { client, watch, .. } = self.context;
        let secrets = Api::namespaced(client.clone(), self.observed.namespace());
        let input = ListInput { observed: self.observed, spec: self.spec, base: self.source, secrets };
        let again =
            self.state.adapters.get_or_insert_default().sync(input, client, watch.waker(&self.observed.key)).await?;
        self.requeue(again);
        Ok(())
    }

    pub(super) fn features(&mut self, outcome: &Outcome) -> Features {
        let (gateway_names, routed) = self.offer(outcome);
        let none = Default::default();
        let adapters = self.state.adapters.as_ref().unwrap_or(&none).statuses(&self.spec.adapters, self.observed);
        Features {
            desired_replicas: self.spec.scaling.map(|_| self.desired_replicas),
            scaling_active: self.state.scaler.as_ref().map(Scaler::condition),
            gateway_names,
            routed,
            adapters_ready: adapters::condition(&adapters),
            adapters,
        }
    }
}
