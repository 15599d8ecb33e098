//! The list of adapters that a model's pods follow. It has their credentials, so it is kept in a Secret.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::{Patch, PatchParams};
use shardwright_crds::{Adapter, InferenceModelSpec};
use shardwright_protocol::{AdapterEntry, AdapterList};

use crate::build::{adapter_list, adapter_location};
use crate::digest::{digest, to_json};
use crate::names::{ADAPTERS_KEY, FIELD_MANAGER, adapters_secret};
use crate::observe::Observed;
use crate::owned::belongs_to;
use crate::source::{self, Source, Variable, read_variables, withheld};

pub struct ListInput<'a> {
    pub observed: &'a Observed,
    /// With `lora` as it is planned for.
    pub spec: &'a InferenceModelSpec,
    pub base: &'a dyn Source,
    pub secrets: Api<Secret>,
}

#[derive(Default)]
pub struct Written {
    /// The name and the id of each entry.
    pub entries: BTreeMap<String, String>,
    /// Why an adapter is unavailable before any pod has tried it, by its name.
    pub problems: HashMap<String, String>,
    pub has_changed: bool,
}

/// An adapter's commit stays the same while this does.
pub fn revision_digest(adapter: &Adapter, observed: &Observed) -> String {
    source::of(&adapter.model).map(|source| source.revision_digest(observed.replan())).unwrap_or_default()
}

impl ListInput<'_> {
    /// Covers all that the list depends on, but for the credentials.
    pub fn digest(&self) -> String {
        let commits = Vec::from_iter(self.spec.adapters.iter().map(|adapter| self.pinned_commit(adapter)));
        digest(&(self.observed.metadata.generation, self.observed.replan(), &self.spec.lora, commits))
    }

    /// The error says why the Secret cannot be written.
    pub async fn write(&self) -> kube::Result<Result<Written, String>> {
        let name = adapters_secret(&self.observed.metadata);
        let live = self.secrets.get_opt(&name).await?;
        if live.as_ref().is_some_and(|live| !belongs_to(live, &self.observed.metadata)) {
            return Ok(Err(format!("A Secret named {name} exists that this resource does not own. Delete it.")));
        }
        let stored = live.and_then(|live| live.data?.remove(ADAPTERS_KEY));
        let stored = stored.and_then(|ByteString(json)| serde_json::from_slice::<AdapterList>(&json).ok());
        let (list, problems) = self.list(stored.as_ref()).await;

        let has_changed = stored.as_ref() != Some(&list);
        if has_changed {
            let secret = Patch::Apply(adapter_list(&self.observed.metadata, to_json(&list)));
            match self.secrets.patch(&name, &PatchParams::apply(FIELD_MANAGER).force(), &secret).await {
                Err(kube::Error::Api(refusal)) if matches!(refusal.code, 400 | 403 | 413 | 422) => {
                    return Ok(Err(format!("The list of adapters cannot be written: {}", refusal.message)));
                }
                written => written?,
            };
        }
        let entries = list.adapters.into_iter().map(|entry| (entry.name, entry.id)).collect();
        Ok(Ok(Written { entries, problems, has_changed }))
    }

    async fn list(&self, stored: Option<&AdapterList>) -> (AdapterList, HashMap<String, String>) {
        let (mut list, mut problems, mut credentials) = (AdapterList::default(), HashMap::new(), HashMap::new());
        for adapter in &self.spec.adapters {
            match self.entry(adapter, &mut credentials).await {
                Ok(entry) => list.adapters.push(entry),
                Err(problem) => {
                    // What serves under this name goes on, as when a Secret is being made anew.
                    let earlier =
                        stored.iter().flat_map(|list| &list.adapters).find(|entry| entry.name == adapter.name);
                    list.adapters.extend(earlier.cloned());
                    problems.insert(adapter.name.clone(), problem);
                }
            }
        }
        (list, problems)
    }

    /// Adapters often share their `credentials`, which are then read once.
    async fn entry(
        &self,
        adapter: &Adapter,
        credentials: &mut HashMap<String, Result<BTreeMap<String, String>, String>>,
    ) -> Result<AdapterEntry, String> {
        let source = source::of(&adapter.model).map_err(|cause| cause.message)?;
        let no_claim =
            |claim| format!("PersistentVolumeClaim {claim} does not exist, is not bound, or is ReadWriteOncePod.");
        let model = adapter_location(self.spec, self.base, &adapter.model).map_err(no_claim)?;
        let variables = source.variables();
        let variables = match credentials.get(&to_json(&variables)) {
            Some(known) => known.clone(),
            None => credentials.entry(to_json(&variables)).or_insert(self.values(variables).await).clone(),
        }?;
        let named = adapter.model.hugging_face.as_ref().map(|hub| hub.revision.as_str());
        let revision = self.pinned_commit(adapter).or(named).map(str::to_owned);
        Ok(AdapterEntry {
            name: adapter.name.clone(),
            model,
            revision,
            id: revision_digest(adapter, self.observed),
            variables,
        })
    }

    /// What is meant for the base model's store must not reach the adapter's, so it is unset. The spec's `env` stays.
    async fn values(&self, variables: Vec<Variable>) -> Result<BTreeMap<String, String>, String> {
        let of_base = withheld(self.base.variables(), &self.spec.pod.env);
        let unset =
            Vec::from_iter(of_base.chain(variables.iter().map(Variable::name)).map(|name| (name, String::new())));
        let values = read_variables(variables, "the adapter", &self.secrets).await;
        let values = values.map_err(|cause| cause.message)?;
        Ok(unset.into_iter().chain(values).map(|(name, value)| (name.to_owned(), value)).collect())
    }

    fn pinned_commit(&self, adapter: &Adapter) -> Option<&str> {
        let stored = self.observed.status.adapters.iter().find(|stored| stored.name == adapter.name)?;
        stored.commit.as_deref().filter(|_| stored.revision_digest == revision_digest(adapter, self.observed))
    }
}
