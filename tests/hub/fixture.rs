use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use shardwright_hub::{Cache, Error, Hub, RetryPolicy, Snapshot};
use shardwright_hub_standin::{Request, StandIn};
use tempfile::TempDir;

pub const REPO: &str = "acme/tiny";
pub const CONFIG: &str = "config.json";
pub const CONFIG_JSON: &str = r#"{"model_type": "llama"}"#;
pub const WEIGHTS: &str = "model.safetensors";
pub const WEIGHT_BYTES: u64 = 1_000_000;
pub const ATTEMPTS: u32 = 4;

pub fn weights() -> Vec<u8> {
    (0..WEIGHT_BYTES as u32 / 4).flat_map(u32::to_le_bytes).collect()
}

/// A stand-in that holds one model, a client of it, and an empty cache.
pub struct Fixture {
    pub server: StandIn,
    pub hub: Hub,
    pub commit: String,
    pub scratch: TempDir,
}

impl Fixture {
    pub fn new() -> Self {
        let server = StandIn::start().unwrap();
        let hub = Hub::new(&server.endpoint(), None).unwrap().with_retry_policy(retry_policy());
        let mut fixture = Self { server, hub, commit: String::new(), scratch: TempDir::new().unwrap() };
        fixture.commit = fixture.publish(REPO, &[(CONFIG, CONFIG_JSON.as_bytes()), (WEIGHTS, &weights())]);
        fixture
    }

    pub fn folder_of(&self, files: &[(&str, &[u8])]) -> PathBuf {
        let folder = TempDir::new_in(&self.scratch).unwrap().keep();
        for (name, bytes) in files {
            write(&folder.join(name), bytes);
        }
        folder
    }

    pub fn publish(&self, repo: &str, files: &[(&str, &[u8])]) -> String {
        self.server.publish(repo, self.folder_of(files)).unwrap()
    }

    pub fn cache_folder(&self) -> PathBuf {
        self.scratch.path().join("hub")
    }

    pub fn cache(&self) -> Cache {
        Cache::at(self.cache_folder())
    }

    /// A path in the model's part of the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.cache_folder().join("models--acme--tiny").join(path)
    }

    /// A file's path in the cached snapshot.
    pub fn entry(&self, file: &str) -> PathBuf {
        self.cached(&format!("snapshots/{}/{file}", self.commit))
    }

    pub async fn snapshot(&self) -> Snapshot {
        self.hub.snapshot(&self.cache(), REPO, "main").await.unwrap()
    }

    pub async fn read(&self, file: &str) -> Result<Vec<u8>, Error> {
        let path = self.snapshot().await.fetch(file, &|_| ()).await?;
        Ok(fs::read(path.expect("the model has this file")).unwrap())
    }

    pub async fn assert_weights_arrive(&self) {
        assert!(self.read(WEIGHTS).await.unwrap() == weights(), "the weights differ from those published");
    }

    /// The offset of each download of the weights.
    pub fn offsets(&self) -> Vec<u64> {
        let is_download = |request: &Request| request.to_storage && request.method == "GET";
        self.server.requests().into_iter().filter(is_download).map(|request| request.offset.unwrap_or(0)).collect()
    }
}

pub fn retry_policy() -> RetryPolicy {
    let pause = Duration::from_millis(1);
    RetryPolicy { attempts: ATTEMPTS, first_pause: pause, longest_pause: pause, ..RetryPolicy::default() }
}

pub fn write(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

#[track_caller]
pub fn assert_says(message: impl ToString, phrase: &str) {
    let message = message.to_string();
    assert!(message.contains(phrase), "{phrase:?} is not in: {message}");
}
