//! The chat template and the parsers, as the runtime gets them.
//!
//! The template travels in a variable and not in a volume: a missing ConfigMap then shows in the container's status,
//! where the operator sees it. A flag names the variable, so that a runtime that is too old refuses it.

use k8s_openapi::api::core::v1::EnvVar;
use shardwright_crds::InferenceModelSpec;

use crate::env;

const TEMPLATE_VARIABLE: &str = "SHARDWRIGHT_CHAT_TEMPLATE_TEXT";

pub(super) fn arguments(spec: &InferenceModelSpec) -> impl Iterator<Item = String> {
    let flags = [
        ("tool-call-parser", spec.tool_call_parser.clone()),
        ("reasoning-parser", spec.reasoning_parser.clone()),
        // The kubelet puts the text here, and does not expand what is in it.
        ("chat-template-text", spec.chat_template.as_ref().map(|_| format!("$({TEMPLATE_VARIABLE})"))),
    ];
    // With `=`, a template that starts with a dash is not taken for a flag.
    flags.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)))
}

pub(super) fn variable(spec: &InferenceModelSpec) -> Option<EnvVar> {
    let template = spec.chat_template.as_ref()?;
    Some(match &template.config_map_key_ref {
        Some(reference) => env::from_config_map(TEMPLATE_VARIABLE, reference),
        None => env::verbatim(TEMPLATE_VARIABLE, template.inline.as_deref().unwrap_or_default()),
    })
}
