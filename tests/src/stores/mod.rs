//! Real servers that hold models: MinIO and Docker's registry. `scripts/install-tools storage` installs them.

mod proxy;
mod registry;
mod s3;

use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use tempfile::TempDir;

pub use proxy::{Action, Proxy};
pub use registry::Registry;
pub use s3::S3;

/// Of both servers.
pub const USER: &str = "tester";
pub const PASSWORD: &str = "made-up-password";

/// A server, which is stopped when this is dropped.
struct Daemon {
    child: Child,
    _folder: TempDir,
}

impl Daemon {
    /// Waits until `probe`, a URL, is served.
    fn start(command: &mut Command, folder: TempDir, probe: &str) -> Self {
        let log = File::create(folder.path().join("log")).unwrap();
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn();
        let log = folder.path().join("log");
        let mut daemon = Self { child: child.expect("run `scripts/install-tools storage`"), _folder: folder };
        crate::server::eventually("the server's answer", || {
            assert!(daemon.child.try_wait().unwrap().is_none(), "{}", std::fs::read_to_string(&log).unwrap());
            curl().arg(probe).output().unwrap().status.success().then_some(())
        });
        daemon
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A company's own certificate authority, and a certificate of it for 127.0.0.1.
pub struct Authority(TempDir);

impl Authority {
    pub fn create() -> Self {
        let folder = TempDir::new().unwrap();
        let server = "-subj /CN=store -CA ca.pem -CAkey ca.key -out public.crt -keyout private.key \
                      -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
        for flags in ["-subj /CN=company -out ca.pem -keyout ca.key", server] {
            let arguments = format!("req -x509 -newkey rsa:2048 -nodes {flags}");
            run(Command::new("openssl").args(arguments.split_whitespace()).current_dir(&folder));
        }
        Self(folder)
    }

    pub fn pem_file(&self) -> PathBuf {
        self.0.path().join("ca.pem")
    }
}

/// With none of the caller's credentials, proxies or settings.
fn tool(name: &str) -> Command {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/install-tools");
    let mut command =
        Command::new(Path::new(run(Command::new(script).arg("path")).trim()).join("storage/bin").join(name));
    command.env_clear().env("HOME", std::env::temp_dir());
    command
}

fn curl() -> Command {
    let mut command = Command::new("curl");
    command.args(["--silent", "--show-error", "--fail-with-body", "--insecure", "--noproxy", "*"]);
    command
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?}: {stdout}{stderr}");
    stdout
}

/// `HOST:PORT`.
fn free_address(host: &str) -> String {
    TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().to_string()
}

pub fn file_names(folder: &Path) -> Vec<String> {
    folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}
