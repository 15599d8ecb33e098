//! What every pod has in common: the `restricted` Pod Security Standard, and no more of the cluster than it needs.

use k8s_openapi::DeepMerge;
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
        security_context: Some(overridden(pod_defaults(settings), &user.pod_security_context)),
        ..Default::default()
    }
}

pub(super) fn restricted_container(name: &str, image: &str, user: &PodSettings) -> Container {
    let defaults = SecurityContext {
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { drop: Some(vec!["ALL".to_owned()]), add: None }),
        ..Default::default()
    };
    Container {
        name: name.to_owned(),
        image: Some(image.to_owned()),
        termination_message_path: Some(TERMINATION_LOG.to_owned()),
        termination_message_policy: Some("FallbackToLogsOnError".to_owned()),
        security_context: Some(overridden(defaults, &user.security_context)),
        ..Default::default()
    }
}

fn pod_defaults(settings: &Settings) -> PodSecurityContext {
    // OpenShift gives each pod ids from its namespace's range, and refuses any others.
    let id = (!settings.is_openshift).then_some(USER);
    PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user: id,
        run_as_group: id,
        fs_group: id,
        // Otherwise the kubelet would change the owner of every file in a cache at each start.
        fs_group_change_policy: Some("OnRootMismatch".to_owned()),
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".to_owned(), localhost_profile: None }),
        ..Default::default()
    }
}

fn overridden<T: DeepMerge + Clone + Default>(mut defaults: T, users: &Option<T>) -> T {
    defaults.merge_from(users.clone().unwrap_or_default());
    defaults
}
