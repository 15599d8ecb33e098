//! Keeps the current plan if it is still valid, and otherwise makes a new one.

use shardwright_crds::Plan;

use super::Reconciler;
use super::state::{Checkpoint, Reads};
use crate::history::template_of;
use crate::observe::Claims;
use crate::planning::PlanInput;
use crate::pods::ModelPod;
use crate::reason::{Cause, Unplanned};
use crate::{planning, references};

const CHECKPOINTS: [Checkpoint; 2] = [Checkpoint::Model, Checkpoint::Draft];

impl Reconciler<'_> {
    pub(super) async fn choose_plan(&mut self) -> Result<Plan, Unplanned> {
        let earlier_reads = self.state.reads.take().map(|reads| *reads);
        let (client, namespace) = (&self.context.client, self.observed.namespace());
        self.claims = Claims::get(self.spec, client, namespace).await?;
        if self.unedited_plan().is_none() {
            let running = self.history.running.as_ref().and_then(template_of).and_then(|template| template.spec);
            references::check(self.spec, running.as_ref(), client, namespace).await?;
        }
        if let Some(plan) = self.reusable_plan().cloned()
            && self.still_holds(&plan)
        {
            return Ok(plan);
        }

        let (mut reads, spec_digest) = (earlier_reads.unwrap_or_default(), self.plan_input().spec_digest());
        if reads.spec_digest != spec_digest {
            reads = Reads { spec_digest, done: Vec::new(), ..reads };
        }
        for checkpoint in CHECKPOINTS {
            if self.known(checkpoint).is_none() {
                self.read(checkpoint, &mut reads).await?;
            }
        }
        let mut plan = self.new_plan()?;
        for checkpoint in CHECKPOINTS {
            if !reads.done.contains(&checkpoint) && self.must_download_for(checkpoint, &plan) {
                self.read(checkpoint, &mut reads).await?;
                plan = self.new_plan()?;
            }
        }
        Ok(plan)
    }

    fn new_plan(&self) -> Result<Plan, Cause> {
        let source = self.facts.source.as_ref().expect("the source has been read");
        self.plan_input().plan(source, &self.context.watch.cache().fleet)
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
}
