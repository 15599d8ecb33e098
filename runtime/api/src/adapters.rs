//! The LoRA adapters that requests may name, and `GET /adapters`' list of how far the server is with each.

use std::sync::{Arc, PoisonError, RwLock};

use axum::http::StatusCode;
use shardwright_loader::LoraAdapter;
use shardwright_protocol::{AdapterReport, AdapterState};

use crate::error::ApiError;

#[derive(Clone)]
pub struct ListedAdapter {
    pub report: AdapterReport,
    /// What requests get. While its replacement loads, or if that is refused, this is the earlier version.
    pub weights: Option<Arc<LoraAdapter>>,
}

#[derive(Default)]
pub struct Adapters(RwLock<Arc<[ListedAdapter]>>);

impl Adapters {
    /// A request that has its adapter keeps it. Of two with one name, requests get the first.
    pub fn replace(&self, adapters: impl Iterator<Item = ListedAdapter>) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = adapters.collect();
    }

    pub(crate) fn reports(&self) -> Vec<AdapterReport> {
        self.list().iter().map(|adapter| adapter.report.clone()).collect()
    }

    /// Of those that are served.
    pub(crate) fn names(&self) -> Vec<String> {
        self.list().iter().filter(|each| each.weights.is_some()).map(|each| each.report.name.clone()).collect()
    }

    /// None if no adapter has this name.
    pub(crate) fn find(&self, name: &str) -> Option<Result<Arc<LoraAdapter>, ApiError>> {
        let list = self.list();
        let ListedAdapter { report, weights } = list.iter().find(|adapter| adapter.report.name == name)?;
        Some(weights.clone().ok_or_else(|| {
            let (status, code, state) = match report.state {
                AdapterState::Refused => (StatusCode::BAD_REQUEST, "adapter_refused", "was refused"),
                AdapterState::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "adapter_unavailable", "is unavailable"),
                _ => (StatusCode::SERVICE_UNAVAILABLE, "adapter_loading", "is loading"),
            };
            let cause = report.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
            ApiError::new(status, format!("the adapter `{name}` {state}{cause}")).with_code(code)
        }))
    }

    fn list(&self) -> Arc<[ListedAdapter]> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
