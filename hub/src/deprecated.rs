//! The former names of public items.

use crate::{Hub, RetryPolicy};

#[deprecated(note = "renamed to `RetryPolicy`")]
pub type Patience = RetryPolicy;

impl Hub {
    #[deprecated(note = "renamed to `with_retry_policy`")]
    pub fn with_patience(&self, patience: RetryPolicy) -> Self {
        self.with_retry_policy(patience)
    }
}
