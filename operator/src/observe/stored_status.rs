//! Reads a status field by field, so that one which another release wrote differently does not cost the rest.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use shardwright_crds::{InferenceModelStatus, Plan};

#[derive(Default)]
pub struct Unreadable {
    /// Each as `FIELD: WHY`.
    pub fields: Vec<String>,
    /// An unreadable `plan` as it is stored. It stays until there is a new one.
    pub plan: Option<Value>,
    /// Its readable fields. Its sizes may be blank, so it can guide a new plan but cannot run.
    pub rest_of_plan: Option<Box<Plan>>,
}

pub fn read(stored: &Value) -> (InferenceModelStatus, Unreadable) {
    if let Ok(status) = InferenceModelStatus::deserialize(stored) {
        return (status, Unreadable::default());
    }
    let (status, fields) = readable_fields::<InferenceModelStatus>(stored, json!({}));
    let status = status.unwrap_or_default();
    let plan = stored.get("plan").filter(|_| status.plan.is_none()).cloned();
    let blank = json!({
        "summary": "", "version": 0, "runtimeImage": "", "revisionDigest": "", "specDigest": "", "shards": 1,
        "maxContextTokens": 0, "minConcurrentSequences": 0, "maxBatchTokens": 0, "maxBatchSequences": 0,
        "kvCacheTokens": 0, "ranks": [], "hostMemoryBytes": 0, "downloadBytes": 0,
    });
    let rest_of_plan = plan.as_ref().and_then(|plan| readable_fields(plan, blank).0);
    (status, Unreadable { fields, plan, rest_of_plan })
}

/// Lays each field of `stored` that parses over `blank`, and says why the others do not.
fn readable_fields<T: DeserializeOwned>(stored: &Value, blank: Value) -> (Option<T>, Vec<String>) {
    let (mut kept, mut problems) = (blank, Vec::new());
    for (name, field) in stored.as_object().into_iter().flatten() {
        let mut tried = kept.clone();
        tried[name] = field.clone();
        match T::deserialize(&tried) {
            Ok(_) => kept = tried,
            Err(error) => problems.push(format!("{name}: {error}")),
        }
    }
    (T::deserialize(kept).ok(), problems)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{LLAMA_8B, a10g, plan, spec};

    #[test]
    fn an_unreadable_field_is_named_and_the_commit_and_the_other_fields_are_kept() {
        let plan = plan(LLAMA_8B, &spec(json!({})), &[a10g(1)]).unwrap();
        let mut stored = json!({"plan": plan, "observedReplan": "1"});
        stored["plan"]["task"] = "transcribe".into();
        let (status, unreadable) = read(&stored);
        assert_eq!(status, InferenceModelStatus { observed_replan: Some("1".to_owned()), ..Default::default() });
        assert!(matches!(&unreadable.fields[..], [problem] if problem.starts_with("plan: unknown variant")));
        assert_eq!(unreadable.rest_of_plan.as_deref(), Some(&Plan { task: None, ..plan }));
        assert!(read(&Value::Null).1.fields.is_empty());
    }
}
