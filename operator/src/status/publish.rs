//! Writes the status if it has changed, and records an Event for each notable change.

use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::api::{Patch, PatchParams};
use kube::{Client, Resource};
use kube_runtime::events::{Event, EventType, Recorder};
use serde_json::json;
use shardwright_crds::{InferenceModel, InferenceModelStatus};

use super::features::{ADAPTERS_READY, ROUTED, SCALING_ACTIVE};
use super::{DEGRADED, PLANNED, READY, find, shorten};
use crate::names::FIELD_MANAGER;
use crate::observe::{Observed, models};
use crate::reason::Reason;

pub async fn publish(client: &Client, observed: &Observed, status: InferenceModelStatus) -> kube::Result<()> {
    if status == observed.status {
        return Ok(());
    }
    let model = ObjectReference {
        api_version: Some(InferenceModel::api_version(&()).into_owned()),
        kind: Some(InferenceModel::kind(&()).into_owned()),
        namespace: observed.metadata.namespace.clone(),
        name: observed.metadata.name.clone(),
        uid: observed.metadata.uid.clone(),
        ..Default::default()
    };
    let (namespace, name) = (model.namespace.as_deref().unwrap_or_default(), model.name.as_deref().unwrap_or_default());
    let mut stored = json!(status);
    if let Some(plan) = observed.unreadable.plan.clone().filter(|_| status.plan.is_none()) {
        stored["plan"] = plan;
    }
    // The uid keeps this status off a new resource of the same name.
    let patch = json!([
        {"op": "test", "path": "/metadata/uid", "value": model.uid},
        {"op": "add", "path": "/status", "value": stored},
    ]);
    let patch = Patch::<()>::Json(serde_json::from_value(patch).map_err(kube::Error::SerdeError)?);
    let params = PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..Default::default() };
    match models(client, namespace).patch_status(name, &params, &patch).await {
        Err(kube::Error::Api(refusal)) if refusal.is_not_found() => return Ok(()),
        written => written?,
    };

    let changes = status.conditions.iter().filter_map(|now| event_for(find(&observed.status, &now.type_), now));
    for event in unreadable_event(&observed.unreadable.fields).into_iter().chain(changes) {
        tracing::info!("{namespace}/{name}: {}: {}", event.reason, event.note.as_deref().unwrap_or_default());
        // A new Recorder each time: a reused one merges Events of the same reason, and would drop a new message.
        if let Err(error) = Recorder::new(client.clone(), FIELD_MANAGER.into()).publish(&event, &model).await {
            tracing::warn!("{namespace}/{name}: cannot record an Event: {error}");
        }
    }
    Ok(())
}

fn unreadable_event(fields: &[String]) -> Option<Event> {
    let mut note = format!("These fields of the status cannot be read, and will be made anew. {}.", fields.join("; "));
    shorten(&mut note);
    let (reason, action) = ("StatusUnreadable".to_owned(), "Plan".to_owned());
    (!fields.is_empty()).then_some(Event {
        type_: EventType::Warning,
        reason,
        note: Some(note),
        action,
        secondary: None,
    })
}

fn event_for(before: Option<&Condition>, now: &Condition) -> Option<Event> {
    let flipped = before.is_none_or(|before| before.status != now.status);
    let reworded = before.is_none_or(|before| before.message != now.message);
    let (type_, action) = match (now.type_.as_str(), now.status.as_str()) {
        (PLANNED, "True") if reworded => (EventType::Normal, "Plan"),
        (PLANNED, _) if reworded && now.reason != Reason::Inspecting.name() => (EventType::Warning, "Plan"),
        (READY, "True") if flipped => (EventType::Normal, "Serve"),
        // Planned has reported a rollback already.
        (DEGRADED, "True") if reworded && now.reason != Reason::RolledBack.name() => (EventType::Warning, "Serve"),
        (SCALING_ACTIVE | ROUTED | ADAPTERS_READY, "False")
            if reworded && now.reason != Reason::AdapterPending.name() =>
        {
            (EventType::Warning, "Serve")
        }
        _ => return None,
    };
    let note = Some(now.message.clone());
    Some(Event { type_, reason: now.reason.clone(), note, action: action.to_owned(), secondary: None })
}
