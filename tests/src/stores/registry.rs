//! Docker's registry, behind a password, and the real tools that push to it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use super::{Authority, Daemon, PASSWORD, USER, file_names, free_address, run, tool};

/// `PASSWORD`, by bcrypt.
const PASSWORD_HASH: &str = "$2y$04$abcdefghijklmnopqrstuuO1jF9ESPL.ukSEZLHaNkHI8/ztECE2C";

pub struct Registry {
    pub address: String,
    folder: PathBuf,
    is_plain: bool,
    _daemon: Daemon,
}

impl Registry {
    /// With an `authority`, it speaks TLS.
    pub fn start(host: &str, authority: Option<&Authority>) -> Self {
        let (scratch, address) = (TempDir::new().unwrap(), free_address(host));
        let folder = scratch.path().to_owned();
        let mut config = json!({
            "version": 0.1, "http": {"addr": address},
            "storage": {"filesystem": {"rootdirectory": folder.join("data")}, "delete": {"enabled": true}},
            "auth": {"htpasswd": {"realm": "test", "path": folder.join("htpasswd")}},
        });
        if let Some(Authority(keys)) = authority {
            let (certificate, key) = (keys.path().join("public.crt"), keys.path().join("private.key"));
            config["http"]["tls"] = json!({"certificate": certificate, "key": key});
        }
        fs::write(folder.join("htpasswd"), format!("{USER}:{PASSWORD_HASH}\n")).unwrap();
        fs::write(folder.join("config.yaml"), config.to_string()).unwrap();
        let probe = format!("{}://{address}/", if authority.is_some() { "https" } else { "http" });
        let daemon =
            Daemon::start(tool("docker-registry").arg("serve").arg(folder.join("config.yaml")), scratch, &probe);
        Self { address, folder, is_plain: authority.is_none(), _daemon: daemon }
    }

    /// Docker's config.json, with a login for `address`.
    pub fn login(address: &str, password: &str) -> String {
        json!({"auths": {address: {"username": USER, "password": password}}}).to_string()
    }

    /// Runs `oras` in `folder`. `{}` in `arguments` stands for the registry.
    pub fn oras(&self, folder: &Path, arguments: &str) -> String {
        let mut oras = tool("oras");
        oras.args(arguments.replace("{}", &self.address).split_whitespace()).current_dir(folder);
        oras.args(if self.is_plain { &["--plain-http"][..] } else { &["--plain-http=false", "--insecure"] });
        run(oras.args(["--username", USER, "--password", PASSWORD]))
    }

    /// Pushes each file of `folder` as a layer, and returns the reference.
    pub fn push_files(&self, folder: &Path, name: &str) -> String {
        self.oras(folder, &format!("push {{}}/{name} {}", file_names(folder).join(" ")));
        format!("{}/{name}", self.address)
    }

    /// Runs `buildah`, with storage of its own. `{}` in `arguments` stands for the registry.
    pub fn buildah(&self, arguments: &str) -> String {
        let mut buildah = Command::new("buildah");
        buildah.args(["--storage-driver", "vfs", "--root"]).arg(self.folder.join("images"));
        buildah.arg("--runroot").arg(self.folder.join("containers"));
        let login = format!("push --tls-verify=false --creds {USER}:{PASSWORD} ");
        let arguments = arguments.replace("push ", &login).replace("{}", &format!("docker://{}", self.address));
        run(buildah.args(arguments.split_whitespace())).trim().to_owned()
    }

    /// Builds a KServe modelcar image of `folder`, under a local `name`.
    pub fn build_modelcar(&self, folder: &Path, name: &str) {
        let container = self.buildah("from scratch");
        self.buildah(&format!("copy {container} {} /models", folder.display()));
        self.buildah(&format!("commit --rm {container} {name}"));
    }

    /// Flips a bit in the middle of the largest blob.
    pub fn damage_largest_blob(&self) {
        let entries = |folder: PathBuf| folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
        let blobs =
            entries(self.folder.join("data/docker/registry/v2/blobs/sha256")).flat_map(entries).flat_map(entries);
        let blob = blobs.max_by_key(|blob| blob.metadata().unwrap().len()).unwrap();
        let mut bytes = fs::read(&blob).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        fs::write(blob, bytes).unwrap();
    }
}
