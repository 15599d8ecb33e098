//! Moves fields to the operator's Apply entry in `metadata.managedFields`.
//!
//! An apply removes a field only if the same manager's last apply set it, and no other entry owns it. So it would
//! leave what a hand edit has added, and what an older operator wrote by create and patch: those are Update entries,
//! even under our name. kubectl migrates from client-side apply in the same way (client-go's `csaupgrade`).

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{FieldsV1, ManagedFieldsEntry};
use serde_json::{Map, Value};

use crate::names::FIELD_MANAGER;

const SPEC: &str = "f:spec";

/// Whether someone else owns part of the spec. What a mutating webhook adds has no manager, and so is left alone.
pub fn is_hand_edit(entry: &ManagedFieldsEntry) -> bool {
    !is_ours(entry) && entry.fields_v1.as_ref().is_some_and(|fields| fields.0.get(SPEC).is_some())
}

/// `entries`, with one Apply entry that owns all our fields and all of the spec. `None` if that is so already.
///
/// Other managers keep their labels, annotations and status.
pub fn taken_over(entries: &[ManagedFieldsEntry], api_version: &str) -> Option<Vec<ManagedFieldsEntry>> {
    let is_our_update = |entry: &ManagedFieldsEntry| is_ours(entry) && entry.operation.as_deref() != Some("Apply");
    if !entries.iter().any(|entry| is_our_update(entry) || is_hand_edit(entry)) {
        return None;
    }
    let (mut ours, mut result) = (Map::new(), Vec::new());
    for entry in entries {
        let mut fields = entry.fields_v1.as_ref().and_then(|fields| fields.0.as_object().cloned()).unwrap_or_default();
        if is_ours(entry) {
            merge(&mut ours, fields);
            continue;
        }
        merge(&mut ours, fields.remove_entry(SPEC).into_iter().collect());
        if !fields.is_empty() {
            result.push(ManagedFieldsEntry { fields_v1: Some(FieldsV1(fields.into())), ..entry.clone() });
        }
    }
    result.push(ManagedFieldsEntry {
        manager: Some(FIELD_MANAGER.to_owned()),
        operation: Some("Apply".to_owned()),
        api_version: Some(api_version.to_owned()),
        fields_type: Some("FieldsV1".to_owned()),
        fields_v1: Some(FieldsV1(ours.into())),
        ..Default::default()
    });
    Some(result)
}

fn is_ours(entry: &ManagedFieldsEntry) -> bool {
    entry.manager.as_deref() == Some(FIELD_MANAGER)
}

/// The union of two field sets. Each is a tree, in which `{}` is an owned leaf and the key `.` owns an inner node.
fn merge(into: &mut Map<String, Value>, from: Map<String, Value>) {
    for (name, field) in from {
        match (into.get_mut(&name), field) {
            (Some(Value::Object(known)), Value::Object(more)) => {
                if known.is_empty() != more.is_empty() {
                    known.insert(".".to_owned(), Map::new().into());
                }
                merge(known, more);
            }
            (_, field) => _ = into.insert(name, field),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn entry(manager: &str, operation: &str, fields: Value) -> ManagedFieldsEntry {
        let entry = json!({
            "manager": manager, "operation": operation, "apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": fields,
        });
        serde_json::from_value(entry).unwrap()
    }

    #[test]
    fn our_updates_and_other_peoples_spec_fields_join_our_apply_entry() {
        let (label, status) = (json!({"f:labels": {"f:team": {}}}), json!({"f:status": {"f:replicas": {}}}));
        let before = [
            entry(FIELD_MANAGER, "Apply", json!({"f:spec": {"f:a": {}}})),
            entry(FIELD_MANAGER, "Update", json!({"f:metadata": {"f:labels": {"f:ours": {}}}, "f:spec": {"f:b": {}}})),
            entry("kubectl-edit", "Update", json!({"f:metadata": label, "f:spec": {"f:a": {"f:inner": {}}}})),
            entry("kubectl-set", "Update", json!({"f:spec": {"f:c": {}}})),
            entry("controller", "Update", status.clone()),
        ];
        let spec = json!({"f:a": {".": {}, "f:inner": {}}, "f:b": {}, "f:c": {}});
        let after = [
            entry("kubectl-edit", "Update", json!({"f:metadata": label})),
            entry("controller", "Update", status),
            entry(FIELD_MANAGER, "Apply", json!({"f:metadata": {"f:labels": {"f:ours": {}}}, "f:spec": spec})),
        ];
        assert_eq!(taken_over(&before, "v1").unwrap(), after);
        assert_eq!(taken_over(&after, "v1"), None);
    }
}
