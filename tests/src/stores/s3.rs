//! MinIO, with one bucket named `models`.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::{Action, Authority, Daemon, PASSWORD, Proxy, USER, curl, file_names, free_address, run, tool};

pub struct S3 {
    pub address: String,
    pub endpoint: String,
    _daemon: Daemon,
}

impl S3 {
    /// With an `authority`, it speaks TLS.
    pub fn start(host: &str, authority: Option<&Authority>) -> Self {
        let (folder, address) = (TempDir::new().unwrap(), free_address(host));
        let endpoint = format!("{}://{address}", if authority.is_some() { "https" } else { "http" });
        let mut minio = tool("minio");
        minio.args(["server", "--address", &address, "--certs-dir"]);
        minio.arg(authority.map_or(folder.path(), |authority| authority.0.path())).arg(folder.path().join("data"));
        minio.envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", PASSWORD)]);
        minio.envs(["MINIO_BROWSER", "MINIO_UPDATE", "MINIO_CALLHOME_ENABLE"].map(|name| (name, "off")));
        let daemon = Daemon::start(&mut minio, folder, &format!("{endpoint}/minio/health/cluster"));
        let s3 = Self { address, endpoint, _daemon: daemon };
        crate::server::eventually("a bucket", || {
            s3.request("PUT", "").output().unwrap().status.success().then_some(())
        });
        s3
    }

    /// Uploads the files of `folder`, and returns their URI.
    pub fn upload(&self, folder: &Path, prefix: &str) -> String {
        for name in file_names(folder) {
            self.put(&format!("{prefix}/{name}"), &folder.join(name));
        }
        format!("s3://models/{prefix}")
    }

    pub fn put(&self, key: &str, file: &Path) {
        run(self.request("PUT", &format!("/{key}")).arg("--upload-file").arg(file));
    }

    pub fn delete(&self, key: &str) {
        run(&mut self.request("DELETE", &format!("/{key}")));
    }

    /// A mock of STS and of the EKS Pod Identity agent. For a request that `is_trusted`, it hands out temporary
    /// credentials that MinIO has really issued.
    pub fn identity_provider(&self, is_trusted: impl Fn(&str) -> bool + Send + Sync + 'static) -> Proxy {
        let mut assume_role = signed("sts");
        let xml =
            run(assume_role.args(["--data", "Action=AssumeRole&Version=2011-06-15", &format!("{}/", self.endpoint)]));
        let field = |name: &str| xml.split(&format!("<{name}>")).nth(1).unwrap().split('<').next().unwrap();
        let json = serde_json::json!({
            "AccessKeyId": field("AccessKeyId"), "SecretAccessKey": field("SecretAccessKey"),
            "Token": field("SessionToken"), "Expiration": field("Expiration"),
        });
        let xml = xml.replace("AssumeRoleRe", "AssumeRoleWithWebIdentityRe");
        Proxy::start(&self.address, move |request| match is_trusted(request) {
            false => Action::answer("400 Bad Request", "<Error><Code>InvalidIdentityToken</Code></Error>"),
            true if request.starts_with("POST") => Action::answer("200 OK", &xml),
            true => Action::answer("200 OK", &json.to_string()),
        })
    }

    fn request(&self, method: &str, path: &str) -> Command {
        let mut curl = signed("s3");
        curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--request", method]);
        curl.arg(format!("{}/models{}", self.endpoint, path.replace(' ', "%20").replace('+', "%2B")));
        curl
    }
}

fn signed(service: &str) -> Command {
    let mut curl = curl();
    curl.args(["--aws-sigv4", &format!("aws:amz:us-east-1:{service}"), "--user", &format!("{USER}:{PASSWORD}")]);
    curl
}
