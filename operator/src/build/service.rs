use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use super::{Blueprint, PORT, PORT_NAME};

impl Blueprint<'_> {
    pub fn service(&self) -> Service {
        let port = ServicePort {
            name: Some(PORT_NAME.to_owned()),
            port: PORT,
            target_port: Some(IntOrString::String(PORT_NAME.to_owned())),
            ..Default::default()
        };
        let spec =
            ServiceSpec { selector: Some(self.selector_labels()), ports: Some(vec![port]), ..Default::default() };
        Service { metadata: self.owned_metadata(), spec: Some(spec), status: None }
    }
}

pub fn endpoint(service: &Service) -> String {
    format!("http://{}.{}.svc:{PORT}", service.name_any(), service.namespace().unwrap_or_default())
}
