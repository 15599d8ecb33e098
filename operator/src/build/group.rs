//! The objects of one group. They all have the group's name, and the StatefulSet owns the others.

use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetSpec, StatefulSetUpdateStrategy};
use k8s_openapi::api::core::v1::{PodTemplateSpec, Secret, Service, ServicePort, ServiceSpec};
use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use k8s_openapi::{ByteString, Resource};
use shardwright_crds::Plan;

use super::{PORT_NAME, member, name_of, owned_metadata};
use crate::digest::digest;
use crate::groups::{DOMAIN, GroupSet, POOL, SIZE};
use crate::names::{GROUP_LABEL, MASTER_PORT};

/// By these on a StatefulSet, Kueue admits its pods together. It names their pod group itself, and cannot if they
/// already have a name for one.
const KUEUE_LABELS: [&str; 2] = ["kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/priority-class"];

pub struct GroupBuilder<'a> {
    pub model: &'a ObjectMeta,
    pub name: &'a str,
}

impl GroupBuilder<'_> {
    /// A StatefulSet's name and 11 more characters must fit in the 63 of the label `controller-revision-hash`. So the
    /// model's name may be cut, and the digest covers all of it.
    pub fn name(model: &ObjectMeta, pod_template: &str, index: usize) -> String {
        format!("{:.36}-{:.8}-{index}", name_of(model), digest(&(name_of(model), pod_template)))
    }

    /// With all its members.
    pub fn stateful_set(&self, (plan, template): (&Plan, &PodTemplateSpec), domain: Option<&str>) -> StatefulSet {
        let (mut template, size) = (template.clone(), plan.pods_per_replica());
        let count = size.to_string();
        let namespace = self.model.namespace.as_deref().unwrap_or_default();
        member::join(template.spec.get_or_insert_default(), self.name, namespace, domain);

        let labels = template.metadata.get_or_insert_default().labels.get_or_insert_default();
        labels.extend(pairs([(GROUP_LABEL, self.name)]));

        let mut metadata = self.metadata();
        let queue = KUEUE_LABELS.map(|key| Some((key, labels.get(key)?.as_str())));
        metadata.labels.get_or_insert_default().extend(pairs(queue.into_iter().flatten()));
        let notes = [(SIZE, Some(count.as_str())), (POOL, plan.gpu_product.as_deref()), (DOMAIN, domain)];
        metadata.annotations = Some(pairs(notes.into_iter().filter_map(|(key, value)| Some((key, value?)))).collect());
        let spec = StatefulSetSpec {
            replicas: Some(size.try_into().unwrap_or(i32::MAX)),
            selector: member::selector(self.name),
            service_name: Some(self.name.to_owned()),
            // No member is ready before all are.
            pod_management_policy: Some("Parallel".to_owned()),
            // A hand edit is undone, and must not replace members one by one meanwhile.
            update_strategy: Some(StatefulSetUpdateStrategy {
                type_: Some("OnDelete".to_owned()),
                rolling_update: None,
            }),
            template,
            ..Default::default()
        };
        StatefulSet { metadata, spec: Some(spec), status: None }
    }

    /// Gives the leader its name in DNS, which the workers need long before it is ready.
    pub fn headless_service(&self, set: &GroupSet) -> Service {
        let port = ServicePort { name: Some("tcp-master".to_owned()), port: MASTER_PORT, ..Default::default() };
        let spec = ServiceSpec {
            cluster_ip: Some("None".to_owned()),
            publish_not_ready_addresses: Some(true),
            selector: member::selector(self.name).match_labels,
            ports: Some(vec![port]),
            ..Default::default()
        };
        Service { metadata: self.owned_by(set), spec: Some(spec), status: None }
    }

    pub fn secret(&self, set: &GroupSet, key: [u8; 32]) -> Secret {
        let text: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
        let data = [(member::KEY.to_owned(), ByteString(text.into_bytes()))];
        Secret { metadata: self.owned_by(set), data: Some(data.into()), immutable: Some(true), ..Default::default() }
    }

    /// Members reach each other on any port, since the stages and NCCL choose theirs as they start.
    pub fn network_policy(&self, set: &GroupSet, opens_http: bool) -> NetworkPolicy {
        let members = NetworkPolicyPeer { pod_selector: Some(member::selector(self.name)), ..Default::default() };
        let http = NetworkPolicyPort { port: Some(IntOrString::String(PORT_NAME.to_owned())), ..Default::default() };
        let mut ingress = vec![NetworkPolicyIngressRule { from: Some(vec![members]), ports: None }];
        ingress.extend(opens_http.then(|| NetworkPolicyIngressRule { from: None, ports: Some(vec![http]) }));
        let spec = NetworkPolicySpec {
            pod_selector: Some(member::selector(self.name)),
            policy_types: Some(vec!["Ingress".to_owned()]),
            ingress: Some(ingress),
            egress: None,
        };
        NetworkPolicy { metadata: self.owned_by(set), spec: Some(spec) }
    }

    fn metadata(&self) -> ObjectMeta {
        let mut metadata = owned_metadata(self.model, self.name);
        metadata.labels.get_or_insert_default().extend(pairs([(GROUP_LABEL, self.name)]));
        metadata
    }

    fn owned_by(&self, set: &GroupSet) -> ObjectMeta {
        let owner = OwnerReference {
            api_version: StatefulSet::API_VERSION.to_owned(),
            kind: StatefulSet::KIND.to_owned(),
            name: set.name.clone(),
            uid: set.uid.clone(),
            controller: Some(true),
            block_owner_deletion: None,
        };
        ObjectMeta { owner_references: Some(vec![owner]), ..self.metadata() }
    }
}

fn pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> impl Iterator<Item = (String, String)> {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned()))
}
