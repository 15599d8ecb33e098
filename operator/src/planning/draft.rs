//! What speculative decoding adds to a plan: the draft model's config, its commit and its download.

use shardwright_crds::{InspectedSource, Plan, PlannedSpeculation};
use shardwright_planner::{self as planner, Bytes, ModelConfig};

use super::PlanInput;
use crate::history::draft_revision;
use crate::reason::{Cause, Reason};
use crate::source::{self, Draft, Reading};
use crate::speculation::to_planner;

impl<'a> PlanInput<'a> {
    pub fn draft(&self) -> Option<Draft<'a>> {
        source::draft_of(self.spec)
    }

    /// What was last read of the draft model that the spec names.
    pub fn inspected_draft(&self) -> Option<&'a InspectedSource> {
        let digest = self.draft()?.digest(self.replan);
        self.draft_source.filter(|known| known.digest == digest)
    }

    /// As [`Self::pinned_commit`], for the draft model.
    pub fn pinned_draft_commit(&self) -> Option<&'a str> {
        self.earlier_plan().filter(|plan| self.has_same_draft(plan))?.speculation.as_ref()?.draft_commit.as_deref()
    }

    pub(super) fn has_same_draft(&self, plan: &Plan) -> bool {
        draft_revision(plan) == self.draft_revision_digest().as_deref()
    }

    fn draft_revision_digest(&self) -> Option<String> {
        Some(self.draft()?.source.revision_digest(self.replan))
    }

    pub(super) fn with_speculation(&self, config: ModelConfig) -> Result<ModelConfig, Cause> {
        let Some(asked) = &self.spec.speculation else { return Ok(config) };
        let draft_json = self.inspected_draft().map(|draft| draft.config.as_str());
        let speculating = config.with_speculation(to_planner(asked.method), asked.num_speculative_tokens, draft_json);
        speculating.map_err(|problem| {
            let what = match self.draft() {
                Some(draft) => format!("{} ({})", Reading::DRAFT.field(), draft.location()),
                None => "speculation.method".to_owned(),
            };
            Reason::InvalidSpec.because(format!("{what} does not suit the model: {problem}."))
        })
    }

    /// `None` also if `layout` cannot speculate. Its summary then says so.
    pub(super) fn planned_speculation(&self, layout: &planner::Plan) -> Option<PlannedSpeculation> {
        Some(PlannedSpeculation {
            method: self.spec.speculation.as_ref()?.method,
            num_speculative_tokens: layout.speculation()?.num_speculative_tokens,
            draft_commit: self.inspected_draft().and_then(|draft| draft.commit.clone()),
            draft_revision_digest: self.draft_revision_digest(),
        })
    }

    /// The bytes of files on the model's claim, and those that each pod downloads to its node's disk.
    pub(super) fn files(&self, model: &ModelConfig) -> (Bytes, Bytes) {
        let of_draft = model.draft_checkpoint_bytes();
        let own = model.checkpoint_bytes() - of_draft;
        let (on_claim, on_node) = if self.claim.is_some() { (own, Bytes(0)) } else { (Bytes(0), own) };
        match self.draft() {
            Some(draft) if draft.is_cached() => (on_claim + of_draft, on_node),
            Some(draft) if draft.is_downloaded() => (on_claim, on_node + of_draft),
            _ => (on_claim, on_node),
        }
    }
}
