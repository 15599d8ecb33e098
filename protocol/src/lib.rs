//! What the operator and a model's pod tell each other: a [`PlanDocument`] on the way in, and an [`ExitReport`] on the
//! way out. The two sides may be of different releases, so the JSON of both is a released interface.
//! The gateway shares the rest with them.

mod adapters;
mod api_key;
mod billing_header;
mod error_body;
mod exit_report;
mod listener;
mod plan_document;
mod scaling;

pub use adapters::{AdapterEntry, AdapterList, AdapterReport, AdapterState, MAX_ADAPTER_MESSAGE_BYTES, MAX_ADAPTERS};
pub use api_key::{KEY_HEADERS, KEY_VARIABLES, KeyDigests, MAX_KEY_FILE_BYTES};
pub use billing_header::without_billing_header;
pub use error_body::{AnthropicError, ErrorBody, OpenAiError, TgiError, shortened};
pub use exit_report::{ExitCause, ExitReport};
pub use listener::listen;
pub use plan_document::{DRAFT_VARIABLE_PAIRS, DRAFT_VARIABLE_PREFIX, PlanDocument, PlanError, check_plan_version};
pub use scaling::{Load, WAKE_CALL, wake_path};

/// The largest body of a request: room for a prompt of a million tokens.
pub const MAX_BODY_BYTES: usize = 8 << 20;
/// What a request may give as `model` to mean the default. TGI ignores the name, so its clients send these.
pub const PLACEHOLDER_NAMES: [&str; 3] = ["", "tgi", "dummy"];
