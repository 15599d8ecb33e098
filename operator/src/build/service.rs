use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::ObjectMeta;

use super::{Builder, PORT_NAME, name_of, owned_metadata, unless_empty};
use crate::groups::Backends;
use crate::names::PORT;

impl Builder<'_> {
    pub fn service(&self, backends: &Backends) -> Service {
        let port = ServicePort {
            name: Some(PORT_NAME.to_owned()),
            port: PORT,
            target_port: Some(IntOrString::String(PORT_NAME.to_owned())),
            ..Default::default()
        };
        let selector = self.selector_labels().into_iter().chain(backends.label()).collect();
        let spec = ServiceSpec { selector: Some(selector), ports: Some(vec![port]), ..Default::default() };
        let annotations = unless_empty(self.spec.service_annotations.clone());
        let metadata = ObjectMeta { annotations, ..owned_metadata(self.model, self.name()) };
        Service { metadata, spec: Some(spec), status: None }
    }
}

pub fn endpoint(model: &ObjectMeta) -> String {
    format!("http://{}.{}.svc:{PORT}", name_of(model), model.namespace.as_deref().unwrap_or_default())
}
