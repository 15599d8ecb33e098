//! The CustomResourceDefinition, and InferenceModels as a release stored them.

use std::process::Command;

use serde_json::Value;
use shardwright_crds::InferenceModel;
use shardwright_planner::ModelConfig;
use shardwright_tests::binary;

use crate::fixtures::{Facts, RELEASES, stored_objects};

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn add_schema(facts: &mut Facts, path: &str, schema: &Value) {
    items(&schema["enum"]).for_each(|value| facts.add(format!("{path} accepts {value}")));
    if let Some(default) = schema.get("default") {
        facts.add(format!("{path} defaults to {default}"));
    }
    // A field that became required would make released manifests invalid, and stored objects impossible to update.
    let mut required: Vec<_> = items(&schema["required"]).map(|name| name.as_str().unwrap()).collect();
    required.sort_unstable();
    let kind = schema["type"].as_str().unwrap_or("int-or-string");
    facts.add(format!(
        "{path}: {kind}{}",
        if kind == "object" { format!(", requires {required:?}") } else { "".into() }
    ));

    // These are Kubernetes' own types, and large.
    if [".affinity", ".env", ".nodeSelectorTerms", ".topologySpreadConstraints"].iter().any(|end| path.ends_with(end)) {
        return;
    }
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        add_schema(facts, &format!("{path}.{name}"), field);
    }
    if let Some(item) = schema.get("items") {
        add_schema(facts, &format!("{path}[]"), item);
    }
}

#[test]
fn the_definition_keeps_released_fields_and_requires_no_more() {
    let output = Command::new(binary("shardwright-operator")).arg("crd").output().unwrap();
    let definition: Value = serde_saphyr::from_str(&String::from_utf8(output.stdout).unwrap()).unwrap();
    let (mut facts, spec) = (Facts::default(), &definition["spec"]);
    facts.add(format!("{} is {}, of kind {}", definition["metadata"]["name"], spec["scope"], spec["names"]["kind"]));
    items(&spec["names"]["shortNames"]).for_each(|name| facts.add(format!("has the short name {name}")));
    for version in items(&spec["versions"]).filter(|version| version["served"] == true) {
        let name = version["name"].as_str().unwrap();
        add_schema(&mut facts, &format!("{name} "), &version["schema"]["openAPIV3Schema"]);
        facts.add(format!("{name} scales by {}", version["subresources"]["scale"]));
        for column in items(&version["additionalPrinterColumns"]) {
            facts.add(format!("{name} prints {} from {}", column["name"], column["jsonPath"]));
        }
    }
    facts.assert_keeps("definition.txt");
}

#[test]
fn stored_models_are_read_whole() {
    for release in RELEASES {
        let models =
            Vec::from_iter(stored_objects(release).into_iter().filter(|each| each["kind"] == "InferenceModel"));
        assert!(!models.is_empty());
        for stored in models {
            let name = format!("{} of {release}", stored["metadata"]["name"]);
            let model: InferenceModel = serde_json::from_value(stored.clone()).expect(&name);
            // The operator hashes the spec, so a field that is lost or gained here would replace the pods.
            let written = serde_json::to_value(&model).unwrap();
            assert_eq!(written["spec"], stored["spec"], "{name}");
            assert_eq!(written["status"], stored["status"], "{name}");
            ModelConfig::parse(&model.status.unwrap().source.unwrap().config).expect(&name);
        }
    }
}
