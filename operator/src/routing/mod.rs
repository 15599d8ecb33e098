//! The operator's part in the gateway: it gives out the names, and wakes models.

mod claims;
mod keys;
mod wake;

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use kube::Api;
use kube::api::{DynamicObject, ListParams};
use serde::Deserialize;
use shardwright_crds::InferenceModelSpec;

use crate::build::served_names;
use crate::reason::Cause;
use crate::source;
use crate::watch::{Watch, key};
use claims::NameClaims;
pub use keys::can_check_keys;
pub use wake::{WakeTarget, Waker};

/// Models in one page of a list. Their statuses are large.
const PAGE: u32 = 50;

pub struct Routing {
    claims: Mutex<NameClaims>,
    pub waker: Arc<Waker>,
    watch: Watch,
}

impl Routing {
    /// Gives each name back to the model whose status has it. Of those that are left to claim one, the oldest is first.
    pub async fn restore(models: Api<DynamicObject>, waker: Arc<Waker>, watch: Watch) -> kube::Result<Self> {
        let (mut claimants, mut page) = (Vec::new(), ListParams::default().limit(PAGE));
        loop {
            let listed = models.list(&page).await?;
            for model in listed.items.iter().filter(|model| model.data["spec"]["gateway"].is_object()) {
                let held = Vec::<String>::deserialize(&model.data["status"]["gatewayNames"]).unwrap_or_default();
                let spec = InferenceModelSpec::deserialize(&model.data["spec"]).ok();
                let wanted = spec.as_ref().and_then(|spec| {
                    Some(with_adapters(served_names(&model.metadata, spec, source::of(&spec.model).ok()?), spec))
                });
                claimants.push((model.metadata.creation_timestamp.clone(), key(model), held, wanted));
            }
            page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                break;
            }
        }
        claimants.sort();
        let mut claims = NameClaims::default();
        claimants.iter().for_each(|(_, model, held, _)| _ = claims.set(model, held.clone()));
        for (_, model, held, wanted) in claimants {
            claims.set(&model, [held, wanted.unwrap_or_default()].concat());
            // If it has been deleted since, only this makes it give its names up.
            watch.wake(model);
        }
        Ok(Self { claims: Mutex::new(claims), waker, watch })
    }

    /// Returns the names that the model gets, and its Routed condition.
    pub fn claim(&self, model: &str, names: Vec<String>) -> (Vec<String>, (bool, Cause)) {
        let mut claims = self.claims.lock().unwrap_or_else(PoisonError::into_inner);
        claims.set(model, names).into_iter().for_each(|affected| self.watch.wake(affected));
        claims.granted(model)
    }

    pub fn withdraw(&self, model: &str) {
        self.waker.set(model, None);
        self.claim(model, Vec::new());
    }
}

/// Each name once.
pub fn with_adapters(base_names: Vec<String>, spec: &InferenceModelSpec) -> Vec<String> {
    let names = base_names.into_iter().chain(spec.adapters.iter().map(|adapter| adapter.name.clone()));
    let mut seen = HashSet::new();
    names.filter(|name| seen.insert(name.clone())).collect()
}
