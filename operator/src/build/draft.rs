//! How pods get their draft model.

use k8s_openapi::api::core::v1::{EnvVar, Volume, VolumeMount};

use super::Builder;
use crate::source::{self, Draft};

impl Builder<'_> {
    /// `None` if the plan does not speculate, whatever the spec asks.
    fn draft(&self) -> Option<Draft<'_>> {
        source::draft_of(self.spec).filter(|_| self.plan.speculation.is_some())
    }

    pub(super) fn draft_flags(&self) -> impl Iterator<Item = (&'static str, String)> {
        let commit = self.plan.speculation.as_ref().and_then(|planned| planned.draft_commit.clone());
        let model = self.draft().map(|draft| ("draft-model", draft.location()));
        model.into_iter().chain(commit.map(|commit| ("draft-revision", commit)))
    }

    /// With the operator's own settings, since the draft may be downloaded even if the model is not.
    pub(super) fn draft_variables(&self) -> Vec<EnvVar> {
        let downloaded = self.draft().filter(|draft| draft.is_downloaded());
        downloaded.map_or(Vec::new(), |draft| [source::hub_env(self.settings), draft.env(self.source)].concat())
    }

    pub(super) fn draft_volume(&self) -> Option<(Volume, VolumeMount)> {
        self.draft()?.mount()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::fixtures::*;
    use crate::planning::PlanInput;

    fn pod(fields: Value) -> Value {
        let spec = spec(fields);
        let draft = crate::source::draft_of(&spec).map(|_| draft_source(&spec, "d1"));
        let input = PlanInput { draft_source: draft.as_ref(), ..plan_input(&spec) };
        let plan = input.plan(&source(LLAMA_8B), &fleet(&[a10g(4)])).unwrap();
        json!(deployment(&spec, &plan))["spec"]["template"]["spec"].take()
    }

    fn pair(model: Value, draft: Value) -> Value {
        json!({"model": model, "speculation": {"method": "draft", "model": draft}})
    }

    fn command_line(pod: &Value) -> String {
        serde_json::from_value::<Vec<String>>(pod["containers"][0]["args"].clone()).unwrap().join(" ")
    }

    /// Each as `NAME=VALUE` without the prefix, with the name of its Secret for a value that is in one.
    fn draft_variables(fields: Value) -> Vec<String> {
        let shown = |each: &Value| {
            let value = each["value"].as_str().or(each["valueFrom"]["secretKeyRef"]["name"].as_str());
            Some(format!("{}={}", each["name"].as_str()?.strip_prefix("SHARDWRIGHT_DRAFT_")?, value?))
        };
        pod(fields)["containers"][0]["env"].as_array().unwrap().iter().filter_map(shown).collect()
    }

    #[test]
    fn the_document_has_the_method_and_the_flags_have_the_draft_and_its_commit() {
        let ngram = command_line(&pod(json!({"speculation": {"method": "ngram", "numSpeculativeTokens": 3}})));
        assert!(ngram.contains(r#""speculation":{"method":"ngram","numSpeculativeTokens":3}"#), "{ngram}");
        assert!(!ngram.contains("--draft"), "{ngram}");

        let pod = pod(pair(json!({"volume": {"claimName": "models"}}), json!({"huggingFace": {"repo": "a/small"}})));
        assert!(command_line(&pod).contains("--draft-model a/small --draft-revision d1"), "{pod}");
        let mirror = json!({"name": "HF_ENDPOINT", "value": "http://mirror"});
        assert!(pod["containers"][0]["env"].as_array().unwrap().contains(&mirror));
    }

    #[test]
    fn the_draft_has_its_own_credentials_and_not_the_models() {
        let private =
            json!({"s3": {"uri": "s3://b/m", "endpoint": "http://one", "credentialsSecretRef": {"name": "a"}}});
        let elsewhere = json!({"s3": {"uri": "s3://b/d", "endpoint": "http://two"}});
        assert_eq!(
            draft_variables(pair(private, elsewhere)),
            ["AWS_ENDPOINT_URL_S3=http://two", "AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=", "AWS_SESSION_TOKEN="]
        );
        let gated = |secret| json!({"huggingFace": {"repo": "a/b", "tokenSecretRef": {"name": secret}}});
        assert_eq!(draft_variables(pair(gated("one"), gated("two"))), ["HF_TOKEN=two"]);
        assert_eq!(draft_variables(pair(gated("one"), json!({"huggingFace": {"repo": "a/c"}}))), ["HF_TOKEN="]);
    }

    #[test]
    fn the_inspection_sees_the_specs_env_as_the_runtime_applies_it_to_the_draft() {
        let mut fields = drafting(json!({"s3": {"uri": "s3://b/d", "endpoint": "http://two"}}));
        let names = ["AWS_ENDPOINT_URL_S3", "AWS_REGION", "SHARDWRIGHT_DRAFT_AWS_REGION", "HTTPS_PROXY"];
        let with_own_key = ["SHARDWRIGHT_DRAFT_AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"];
        fields["env"] =
            Value::from_iter(names.iter().chain(&with_own_key).map(|name| json!({"name": name, "value": name})));
        let seen = crate::source::draft_of(&spec(fields)).unwrap().users_env();
        let value = |name| seen.iter().find(|each| each.name == name).and_then(|each| each.value.as_deref());
        assert_eq!([0, 1, 3].map(|index| value(names[index])), [None, Some(names[2]), Some(names[3])]);
        assert_eq!(value("AWS_SESSION_TOKEN"), None);
    }

    #[test]
    fn a_claim_that_the_model_or_an_adapter_is_also_on_is_one_volume() {
        let on = |claim, path| json!({"volume": {"claimName": claim, "path": path}});
        let mut with_adapters = pair(on("models", "large"), on("tunes", "small"));
        with_adapters["lora"] = json!({"claimNames": ["tunes"]});
        for (fields, claims, volume) in
            [(pair(on("models", "large"), on("models", "small")), 1, "model"), (with_adapters, 2, "draft")]
        {
            let pod = pod(fields);
            assert!(command_line(&pod).contains("--draft-model /draft/small --"), "{pod}");
            assert_eq!(pod["volumes"].to_string().matches("claimName").count(), claims);
            let mount = json!({"name": volume, "mountPath": "/draft", "readOnly": true});
            assert!(pod["containers"][0]["volumeMounts"].as_array().unwrap().contains(&mount), "{pod}");
        }
    }
}
