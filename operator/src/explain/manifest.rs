//! Reads InferenceModels from a file, as `kubectl apply` would.

use anyhow::{Context, Result, bail, ensure};
use kube::api::DynamicObject;
use serde_json::{Value, json};

/// Objects of other kinds are ignored.
pub fn models(yaml: &str) -> Result<Vec<DynamicObject>> {
    let documents: Vec<Value> =
        serde_saphyr::from_multiple(yaml.trim_start_matches('\u{feff}')).context("it is not YAML")?;
    let definition = json!(shardwright_crds::definition());
    let schema = &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];

    let objects = documents
        .iter()
        .flat_map(|document| document["items"].as_array().map_or(std::slice::from_ref(document), Vec::as_slice));
    let read = |model: &Value| {
        ensure!(model["metadata"]["name"].is_string(), "an InferenceModel has no metadata.name");
        check_names(&model["spec"], schema, "spec")?;
        Ok(serde_json::from_value(model.clone())?)
    };
    let models: Vec<_> =
        objects.filter(|object| object["kind"] == "InferenceModel").map(read).collect::<Result<_>>()?;
    ensure!(!models.is_empty(), "it holds no InferenceModel");
    Ok(models)
}

/// Serde would ignore a misspelt field, and the verdict would then be for a different spec.
fn check_names(value: &Value, schema: &Value, path: &str) -> Result<()> {
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        check_names(item, &schema["items"], &format!("{path}[{index}]"))?;
    }
    let Some((fields, known)) = value.as_object().zip(schema["properties"].as_object()) else { return Ok(()) };
    for (name, field) in fields {
        let Some(schema) = known.get(name) else { bail!("{path}.{name} is not a field of an InferenceModel") };
        check_names(field, schema, &format!("{path}.{name}"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    const EXAMPLE: &str = include_str!("../../../examples/inferencemodel.yaml");

    #[test]
    fn models_are_found_among_other_documents_however_the_file_was_saved() {
        let mixed =
            format!("\u{feff}---\nkind: Secret\n---\n{EXAMPLE}---\n# nothing\n---\n{EXAMPLE}").replace('\n', "\r\n");
        assert_eq!(models(&mixed).unwrap().len(), 2);
        let list = json!({"kind": "List", "items": models(EXAMPLE).unwrap()});
        assert_eq!(models(&list.to_string()).unwrap().len(), 1);
    }

    #[test]
    fn a_misspelt_field_is_named() {
        let error = models(&EXAMPLE.replace("tokenSecretRef", "tokenSecret")).unwrap_err();
        assert!(error.to_string().starts_with("spec.model.huggingFace.tokenSecret is not"), "{error}");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_file_gives_models_or_an_error(at in 0..EXAMPLE.len(), damage in "[ -~\n]{0,4}") {
            let damaged = format!("{}{damage}{}", &EXAMPLE[..at], &EXAMPLE[at + 1..]);
            prop_assert!(!models(&damaged).is_ok_and(|models| models.is_empty()));
        }
    }
}
