//! What every pod has in common: the `restricted` Pod Security Standard, and no more of the cluster than it needs.

use k8s_openapi::api::core::v1::{
    Capabilities, Container, LocalObjectReference, PodSecurityContext, PodSpec, SeccompProfile, SecurityContext,
};
use shardwright_crds::PodSettings;

use super::{TERMINATION_LOG, unless_empty};
use crate::settings::Settings;

const USER: i64 = 65532;

pub(super) fn restricted_pod(user: &PodSettings, settings: &Settings) -> PodSpec {
    let ours = settings.image_pull_secrets.iter().map(|name| LocalObjectReference { name: name.clone() });
    let mut secrets = Vec::new();
    for secret in user.image_pull_secrets.iter().cloned().chain(ours) {
        if !secrets.contains(&secret) {
            secrets.push(secret);
        }
    }
    PodSpec {
        image_pull_secrets: unless_empty(secrets),
        service_account_name: user.service_account_name.clone(),
        automount_service_account_token: Some(false),
        // Service links would let any Service's name set variables in the container.
        enable_service_links: Some(false),
        security_context: Some(PodSecurityContext {
            run_as_non_root: Some(true),
            run_as_user: Some(USER),
            run_as_group: Some(USER),
            fs_group: Some(USER),
            // Otherwise the kubelet would change the owner of every file in a cache at each start.
            fs_group_change_policy: Some("OnRootMismatch".to_owned()),
            seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".to_owned(), localhost_profile: None }),
            ..Default::default()
        }),
        ..Default::default()
    }
}

pub(super) fn restricted_container(name: &str, image: &str) -> Container {
    Container {
        name: name.to_owned(),
        image: Some(image.to_owned()),
        termination_message_path: Some(TERMINATION_LOG.to_owned()),
        termination_message_policy: Some("FallbackToLogsOnError".to_owned()),
        security_context: Some(SecurityContext {
            allow_privilege_escalation: Some(false),
            read_only_root_filesystem: Some(true),
            capabilities: Some(Capabilities { drop: Some(vec!["ALL".to_owned()]), add: None }),
            ..Default::default()
        }),
        ..Default::default()
    }
}
