//! What is generated from the resource's types is as committed. `make generate` writes it anew.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};

fn assert_generated(path: &str, expected: &[u8]) {
    let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path);
    if env::var_os("SHARDWRIGHT_GENERATE").is_some() {
        fs::write(&file, expected).unwrap();
    }
    assert!(fs::read(file).unwrap() == expected, "{path} is out of date; run: make generate");
}

#[test]
fn the_committed_definition_is_the_one_that_the_operator_prints() {
    let printed = Command::new(env!("CARGO_BIN_EXE_shardwright-operator")).arg("crd").output().unwrap();
    assert!(printed.status.success());
    assert_generated("charts/shardwright/files/inferencemodel.yaml", &printed.stdout);
}

#[test]
fn the_reference_is_that_of_the_schema() {
    let definition = json!(shardwright_crds::definition());
    let root = &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    let mut page = format!(
        "# InferenceModel reference\n\n<!-- Generated from the schema by `make generate`. -->\n\n`{}/{}`, short name `imodel`.\n{}\n",
        text(&definition["spec"]["group"]),
        text(&definition["spec"]["versions"][0]["name"]),
        text(&root["description"])
    );
    for part in ["spec", "status"] {
        write!(page, "\n## {part}\n\n| field | type | meaning |\n| --- | --- | --- |\n").unwrap();
        rows(&mut page, "", &root["properties"][part]);
    }
    page += "\n## What `kubectl apply` also refuses\n\n";
    rules(&mut page, "metadata.name", root);
    assert_generated("docs/inferencemodel.md", page.as_bytes());
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.replace('\n', " "))
}

fn fields(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema.get("items").unwrap_or(schema)["properties"].as_object().into_iter().flatten()
}

/// The fields of Kubernetes' own types have no description, and get no row.
fn rows(page: &mut String, prefix: &str, schema: &Value) {
    for (name, field) in fields(schema).filter(|(_, field)| field["description"].is_string()) {
        let mut facts = vec![kind(field)];
        if schema["required"].as_array().is_some_and(|required| required.contains(&name.as_str().into())) {
            facts.push("required".to_owned());
        }
        facts.extend(
            field
                .get("default")
                .filter(|default| !default.is_object())
                .map(|default| format!("default `{}`", text(default))),
        );
        writeln!(page, "| `{prefix}{name}` | {} | {} |", facts.join(", "), text(&field["description"])).unwrap();
        rows(page, &format!("{prefix}{name}{}.", if field["type"] == "array" { "[]" } else { "" }), field);
    }
}

fn kind(field: &Value) -> String {
    match (field["enum"].as_array(), field["type"].as_str()) {
        (Some(values), _) => values.iter().map(|value| format!("`{}`", text(value))).collect::<Vec<_>>().join(" or "),
        (None, Some("array")) => format!("list of {}", kind(&field["items"])),
        (None, Some("object")) if field.get("additionalProperties").is_some() => "map".to_owned(),
        (None, Some(name)) => name.to_owned(),
        (None, None) => "integer or string".to_owned(),
    }
}

fn rules(page: &mut String, path: &str, schema: &Value) {
    for rule in schema["x-kubernetes-validations"].as_array().into_iter().flatten() {
        let field = rule["fieldPath"].as_str().unwrap_or_default();
        // A rule of the whole resource may be about its spec.
        let field = if field.starts_with(".spec") { field[1..].to_owned() } else { format!("{path}{field}") };
        writeln!(page, "- `{field}`: {}.", text(&rule["message"])).unwrap();
    }
    for (name, field) in fields(schema) {
        rules(page, &if name == "spec" { name.clone() } else { format!("{path}.{name}") }, field);
    }
}
