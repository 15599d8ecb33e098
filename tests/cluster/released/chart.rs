//! Released values still render, and still have their effect.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;
use shardwright_cluster::{CHART, Cluster};

use super::fixtures::{Facts, RELEASES, path, recording};
use super::name_of;

/// Each value as `PATH = VALUE`. An item of a list goes by its name, if it has one.
fn flatten(path: &str, value: &Value, lines: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => fields.iter().for_each(|(key, field)| flatten(&format!("{path}.{key}"), field, lines)),
        Value::Array(items) => {
            for item in items {
                flatten(&format!("{path}[{}]", item["name"].as_str().unwrap_or_default()), item, lines);
            }
        }
        _ => _ = lines.insert(format!("{path} = {value}")),
    }
}

/// Without the roles, whose rules follow what the operator needs, and the label that holds the version.
fn render(chart: &str, flags: &str) -> BTreeSet<String> {
    let cluster = Cluster::shared();
    let yaml = cluster.run(&format!("helm template shardwright {chart} --namespace home {flags}"));
    let json = cluster.try_run("kubectl label --local -f - -o json app.kubernetes.io/version-", &yaml).unwrap();
    let mut lines = BTreeSet::new();
    for object in serde_json::Deserializer::from_str(&json).into_iter::<Value>().map(Result::unwrap) {
        let (kind, namespace) = (object["kind"].as_str().unwrap(), object["metadata"]["namespace"].as_str());
        if !kind.contains("Role") {
            flatten(&format!("{kind} {}/{} ", namespace.unwrap_or_default(), name_of(&object)), &object, &mut lines);
        }
    }
    lines
}

#[test]
fn released_values_keep_their_effect() {
    let chart = std::env::var("SHARDWRIGHT_CHART").unwrap_or(CHART.to_owned());
    let (plain, mut facts) = (render(&chart, ""), Facts::default());
    for line in render(&chart, "--values tests/released/inputs/values.yaml") {
        // A Deployment's selector cannot be changed, so `helm upgrade` would fail on a new one.
        if !plain.contains(&line) || line.contains(" .spec.selector.") {
            facts.add(line);
        }
    }
    facts.assert_keeps("chart.txt");
}

/// `helm upgrade --reuse-values` takes the defaults from the installed chart, which lacks any value added since.
#[test]
fn the_chart_renders_with_the_defaults_of_a_release() {
    let cluster = Cluster::shared();
    for release in RELEASES.iter().filter(|_| recording().is_none()) {
        let chart = cluster.scratch_folder().join("chart");
        cluster.run(&format!("cp -rL {CHART} {}", chart.display()));
        fs::copy(path(&format!("{release}/values.yaml")), chart.join("values.yaml")).unwrap();
        let image = r#"containers[operator].image = "localhost/shardwright-operator:0.1.0""#;
        assert!(render(chart.to_str().unwrap(), "").iter().any(|line| line.ends_with(image)), "{release}");
    }
}
