//! Fills the gateway's table from InferenceModels and EndpointSlices, which are all that it may read.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::DynamicObject;
use kube::{Api, Client, ResourceExt};
use kube_runtime::watcher::Config;
use serde_json::Value;
use shardwright_gateway::{Endpoint, Gateway, ModelName};

use crate::index::Index;
use crate::names::{MODEL_LABEL, PORT_NAME};
use crate::observe::all_models;
use crate::pods::model_of;
use crate::watch::reflect;

const SERVICE_LABEL: &str = "kubernetes.io/service-name";

/// Returns after the initial lists, and keeps watching in the background.
pub async fn watch(gateway: &Arc<Gateway>, client: Client, namespace: Option<&str>, operator: &str) -> Result<()> {
    let slices = namespace.map_or_else(|| Api::all(client.clone()), |name| Api::namespaced(client.clone(), name));
    let (own, mut by_model) = (gateway.clone(), Index::default());
    // A slice has its Service's labels.
    reflect(slices, Config::default().labels(MODEL_LABEL), move |key, slice: Option<EndpointSlice>| {
        // The headless Service of a group has another name, and lists workers too.
        let slice = slice.filter(|slice| slice.labels().get(SERVICE_LABEL) == slice.labels().get(MODEL_LABEL));
        for model in by_model.set(key, slice.and_then(|slice| Some((model_of(&slice)?, endpoints(&slice))))) {
            own.table.set_endpoints(&model, merged(by_model.group(&model)));
        }
        true
    })
    .await?;

    let (own, mut operators) = (gateway.clone(), Index::default());
    let of_operator = Config::default().labels(&format!("{SERVICE_LABEL}={operator}"));
    reflect(Api::default_namespaced(client.clone()), of_operator, move |key, slice: Option<EndpointSlice>| {
        operators.set(key, slice.map(|slice| (String::new(), endpoints(&slice))));
        let ready = merged(operators.group("")).into_iter().filter(|endpoint| endpoint.is_ready);
        own.table.set_operators(ready.map(|endpoint| endpoint.address).collect());
        true
    })
    .await?;

    let own = gateway.clone();
    reflect(all_models(&client, namespace), Config::default(), move |key, model| {
        let names = model.as_ref().map(names).unwrap_or_default();
        let is_offered = !names.is_empty();
        own.table.set_names(key, names);
        is_offered
    })
    .await
}

fn endpoints(slice: &EndpointSlice) -> Vec<Endpoint> {
    let port = slice.ports.iter().flatten().find(|port| port.name.as_deref() == Some(PORT_NAME));
    let Some(port) = port.and_then(|port| u16::try_from(port.port?).ok()) else { return Vec::new() };
    let endpoints = slice.endpoints.iter().filter_map(|endpoint| {
        let conditions = endpoint.conditions.clone().unwrap_or_default();
        let address = SocketAddr::new(endpoint.addresses.first()?.parse().ok()?, port);
        (conditions.terminating != Some(true))
            .then_some(Endpoint { address, is_ready: conditions.ready != Some(false) })
    });
    endpoints.collect()
}

/// An endpoint that moves between slices is in both for a moment.
fn merged<'a>(slices: impl Iterator<Item = &'a Vec<Endpoint>>) -> Vec<Endpoint> {
    let mut endpoints = Vec::from_iter(slices.flatten().copied());
    endpoints.sort_by_key(|endpoint| endpoint.address);
    endpoints.dedup_by_key(|endpoint| endpoint.address);
    endpoints
}

/// The object is read untyped, so that one which another release wrote cannot stop the watch of all.
fn names(model: &DynamicObject) -> Vec<ModelName> {
    let status = &model.data["status"];
    // The spec counts too, so that a model can be taken off the gateway while no operator runs.
    if !model.data["spec"]["gateway"].is_object() || model.metadata.deletion_timestamp.is_some() {
        return Vec::new();
    }
    let adapter = |name: &str| status["adapters"].as_array()?.iter().find(|adapter| adapter["name"] == name);
    let granted = || status["gatewayNames"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let base = granted().find(|name| adapter(name).is_none());
    let describe = |name: &str| ModelName {
        name: name.to_owned(),
        created: model.creation_timestamp().map_or(0, |time| time.0.as_second()),
        max_context_tokens: status["plan"]["maxContextTokens"].as_u64(),
        parent: adapter(name).and(base).map(str::to_owned),
        is_unlisted: adapter(name).is_some_and(|own| own["state"] == "Refused" || own["state"] == "Unavailable"),
    };
    granted().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_terminating_pod_is_left_out_and_a_starting_one_is_not() {
        let endpoint = |address, conditions| json!({"addresses": [address], "conditions": conditions});
        let slice = json!({
            "addressType": "IPv6", "ports": [{"name": "other", "port": 1}, {"name": "http", "port": 8000}],
            "endpoints": [
                endpoint("fd00::1", json!({})),
                endpoint("fd00::2", json!({"ready": false})),
                endpoint("fd00::3", json!({"ready": false, "serving": true, "terminating": true})),
            ],
        });
        let found = endpoints(&serde_json::from_value(slice).unwrap());
        let found = Vec::from_iter(
            merged([&found, &found].into_iter()).iter().map(|each| (each.address.to_string(), each.is_ready)),
        );
        assert_eq!(found, [("[fd00::1]:8000".to_owned(), true), ("[fd00::2]:8000".to_owned(), false)]);
    }

    #[test]
    fn a_name_needs_both_the_spec_and_the_operator() {
        let adapters = json!([{"name": "sql", "state": "Ready"}, {"name": "lost", "state": "Unavailable"}]);
        let status = json!({"gatewayNames": ["llama", "sql", "lost"], "adapters": adapters});
        let of = |spec, status| {
            names(&serde_json::from_value(json!({"metadata": {}, "spec": spec, "status": status})).unwrap())
        };
        let found = of(json!({"gateway": {}}), &status);
        assert_eq!(
            Vec::from_iter(found.iter().map(|name| (name.parent.as_deref(), name.is_unlisted))),
            [(None, false), (Some("llama"), false), (Some("llama"), true)]
        );
        assert_eq!([of(json!({}), &status), of(json!({"gateway": {}}), &json!({"gatewayNames": 1}))], [[], []]);
    }
}
