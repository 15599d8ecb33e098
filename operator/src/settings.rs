//! What the operator was started with.

use clap::Args;
use kube::Client;

/// The hub's client reads these, in the operator and in the pods.
const HUB_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "SHARDWRIGHT_HUB_CA"];
const OPENSHIFT_GROUP: &str = "security.openshift.io";

#[derive(Args, Clone, Default)]
pub struct Settings {
    /// The image of the pods of new and edited models
    #[arg(long, value_name = "IMAGE", env = "SHARDWRIGHT_RUNTIME_IMAGE")]
    #[arg(default_value = concat!("localhost/shardwright-runtime:", env!("CARGO_PKG_VERSION")))]
    pub runtime_image: String,

    /// The operator's own image, for the Jobs that read a model on a volume
    #[arg(long, value_name = "IMAGE", env = "SHARDWRIGHT_OPERATOR_IMAGE")]
    #[arg(default_value = concat!("localhost/shardwright-operator:", env!("CARGO_PKG_VERSION")))]
    pub operator_image: String,

    /// A Secret, in each model's namespace, that pulls those images; can be repeated
    #[arg(long = "image-pull-secret", value_name = "NAME")]
    pub image_pull_secrets: Vec<String>,

    /// The processors that those images are built for, as in kubernetes.io/arch [default: the operator's own]
    #[arg(long, value_name = "ARCH,...", value_delimiter = ',', value_parser = ["amd64", "arm64"])]
    pub image_architectures: Vec<String>,

    /// The hub that the operator and the model pods read from
    #[arg(long, global = true, value_name = "URL", env = "HF_ENDPOINT", default_value = "https://huggingface.co")]
    pub hub_endpoint: String,

    /// Serve only this namespace [default: all]
    #[arg(long, value_name = "NAMESPACE")]
    pub watch_namespace: Option<String>,

    /// A gateway runs beside the operator. Without one, no model sleeps
    #[arg(long)]
    pub gateway: bool,

    /// The operator's own proxy and CA settings, which are passed on to the pods.
    #[arg(skip = hub_variables())]
    pub hub_variables: Vec<(&'static str, String)>,

    /// Read from the cluster.
    #[arg(skip)]
    pub is_openshift: bool,
}

impl Settings {
    /// Whoever may read a pod may read these settings, so the operator's passwords must not be in them.
    pub fn drop_credentials(&mut self) {
        // The endpoint's path may have an `@`. A proxy has no path, but its password may have a slash.
        let endpoint = &mut self.hub_endpoint;
        let path = endpoint.match_indices('/').nth(2).map_or(endpoint.len(), |(at, _)| at);
        drop_userinfo("HF_ENDPOINT", endpoint, path);
        for (name, url) in self.hub_variables.iter_mut().filter(|(name, _)| name.starts_with("HTTP")) {
            drop_userinfo(name, url, url.len());
        }
    }

    pub async fn detect_openshift(&mut self, client: &Client) -> kube::Result<()> {
        self.is_openshift = client.list_api_groups().await?.groups.iter().any(|group| group.name == OPENSHIFT_GROUP);
        if self.is_openshift {
            tracing::info!("the cluster has {OPENSHIFT_GROUP}, so it chooses the user and group ids of new pods");
        }
        Ok(())
    }
}

/// Removes all from the scheme, if there is one, to the last `@` before `end`.
fn drop_userinfo(name: &str, url: &mut String, end: usize) {
    let Some(at) = url[..end].rfind('@') else { return };
    let scheme = url[..at].split_once("://").filter(|(scheme, _)| !scheme.contains(':'));
    url.replace_range(scheme.map_or(0, |(scheme, _)| scheme.len() + "://".len())..=at, "");
    tracing::warn!("pods get {name} without its credentials; a model that needs some must set it in its env");
}

fn hub_variables() -> Vec<(&'static str, String)> {
    HUB_VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?))).collect()
}

#[cfg(test)]
mod tests {
    use super::Settings;

    #[test]
    fn credentials_are_dropped_and_the_rest_of_a_url_is_kept() {
        for (proxy, expected) in [
            ("http://proxy:3128", "http://proxy:3128"),
            ("http://me:secret@proxy:3128/", "http://proxy:3128/"),
            ("HTTPS://token@[fd00::1]:3128", "HTTPS://[fd00::1]:3128"),
            ("me:secret@proxy:3128", "proxy:3128"),
            ("me:se://cret@proxy:3128", "proxy:3128"),
            ("http://me@corp:se/cr@et@proxy", "http://proxy"),
        ] {
            let hub_variables = ["HTTPS_PROXY", "HTTP_PROXY"].map(|name| (name, proxy.to_owned())).into();
            let mut settings = Settings { hub_variables, ..Default::default() };
            settings.drop_credentials();
            assert!(settings.hub_variables.iter().all(|(_, url)| url == expected), "{proxy}");
        }
        for (endpoint, expected) in [
            ("https://me:secret@mirror", "https://mirror"),
            ("https://me:secret@mirror/api/@hub", "https://mirror/api/@hub"),
            ("https://mirror/api/@hub", "https://mirror/api/@hub"),
        ] {
            let mut settings = Settings { hub_endpoint: endpoint.to_owned(), ..Default::default() };
            settings.drop_credentials();
            assert_eq!(settings.hub_endpoint, expected);
        }
    }
}
