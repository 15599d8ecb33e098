//! What the operator was started with.

use clap::Args;

/// The hub's client reads these, in the operator and in the pods.
const HUB_VARIABLES: [&str; 4] = ["HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "SHARDWRIGHT_HUB_CA"];

#[derive(Args, Default)]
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

    /// The operator's own proxy and CA settings, which are passed on to the pods.
    #[arg(skip = hub_variables())]
    pub hub_variables: Vec<(&'static str, String)>,
}

fn hub_variables() -> Vec<(&'static str, String)> {
    HUB_VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?))).collect()
}
