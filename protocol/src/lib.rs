//! What the operator and a model's pod tell each other: a [`PlanDocument`] on the way in, and an [`ExitReport`] on the
//! way out. The two sides may be of different releases, so the JSON of both is a released interface.

mod exit_report;
mod listener;
mod plan_document;

pub use exit_report::{ExitCause, ExitReport};
pub use listener::listen;
pub use plan_document::{PlanDocument, PlanError, check_plan_version};
