//! A model's files at one commit: an OCI manifest's digest, or a digest of S3's ETags.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardwright_download::{Lock, Observer, RetryPolicy};
use tokio::sync::{Mutex, RwLock};

use crate::access::Access;
use crate::cache::Cache;
use crate::error::{Error, ErrorKind, Result};
use crate::fetch::Remote;
use crate::guard::{self, Guard};
use crate::oci::{self, Keep, Repository};
use crate::store::{self, File, Files, Store, is_sha256};
use crate::weights::{other_format, printable};
use crate::{s3, verify};

const CONFIG: &str = "config.json";
const ADAPTER_CONFIG: &str = "adapter_config.json";
const MAX_TEXT_BYTES: u64 = 32 << 20;

#[derive(Default)]
pub struct Options<'a> {
    /// An earlier [`Snapshot::commit`]. Unset, whatever is there now.
    pub commit: Option<&'a str>,
    /// Where downloads go. Unset, nothing is written, and only [`Snapshot::text`] reads.
    pub cache: Option<&'a Path>,
    /// Told of the bytes of compressed layers, which have to be read to list their files.
    pub observer: Option<&'a dyn Observer>,
}

pub struct Snapshot {
    uri: String,
    commit: String,
    files: Files,
    store: Arc<dyn Store>,
    cache: Option<Cache>,
    guard: Option<Guard>,
    /// By the digest of a plain tar layer. Each download of a member holds it for reading.
    in_flight: Mutex<HashMap<String, Arc<RwLock<()>>>>,
}

pub fn is_uri(model: &str) -> bool {
    model.split_once("://").is_some_and(|(scheme, _)| ["s3", "oci"].contains(&&*scheme.to_ascii_lowercase()))
}

impl Snapshot {
    /// The model must have a config.json.
    pub async fn open(uri: &str, access: &Access, options: &Options<'_>) -> Result<Self> {
        let policy = if options.cache.is_some() { Default::default() } else { store::quick() };
        let snapshot = Self::list(uri, access, options, policy).await?;
        if snapshot.has(CONFIG) { Ok(snapshot) } else { Err(snapshot.lack_of_config()) }
    }

    /// The same for a LoRA adapter, which must have an adapter_config.json. If it `fails_fast`, listing the files does
    /// not wait out an outage.
    pub async fn open_adapter(uri: &str, access: &Access, options: &Options<'_>, fails_fast: bool) -> Result<Self> {
        let policy = if fails_fast { store::quick() } else { Default::default() };
        let snapshot = Self::list(uri, access, options, policy).await?;
        let lack = || ErrorKind::NotFound.because(format!("{uri} has no {ADAPTER_CONFIG}"));
        if snapshot.has(ADAPTER_CONFIG) { Ok(snapshot) } else { Err(lack()) }
    }

    async fn list(uri: &str, access: &Access, options: &Options<'_>, policy: RetryPolicy) -> Result<Self> {
        let guard = if access.is_for_tenant { Some(Guard::start().await?) } else { None };
        let listed = list(uri, access, options, policy, guard.as_ref().map(|guard| guard.url.as_str())).await;
        let (store, files, commit) = listed.map_err(|error| failure(uri, guard.as_ref(), error))?;
        let cache = options.cache.map(|root| Cache::new(root, uri, &commit));
        Ok(Self { uri: uri.to_owned(), commit, files, store, cache, guard, in_flight: Default::default() })
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.files.keys().cloned().collect()
    }

    pub fn has(&self, file: &str) -> bool {
        self.files.contains_key(file)
    }

    /// Whether the file is in the cache already.
    pub fn holds(&self, file: &str) -> bool {
        self.has(file) && self.cache.as_ref().is_some_and(|cache| cache.file(file).exists())
    }

    /// A small file, without any byte-order mark. `None` if there is no such file.
    pub async fn text(&self, name: &str) -> Result<Option<String>> {
        let Some(file) = self.files.get(name) else { return Ok(None) };
        let read = async {
            let bytes = match file {
                File::Remote { range, .. } if self.guard.is_some() && range.end - range.start > guard::MAX_BYTES => {
                    return Err(ErrorKind::NeedsPod.because("it is too large"));
                }
                File::Remote { object, range } if range.end - range.start <= MAX_TEXT_BYTES => {
                    Remote { store: &*self.store, name, object, range }.bytes().await?
                }
                File::InMemory(bytes) if self.guard.is_some() && bytes.len() as u64 > guard::MAX_BYTES => {
                    return Err(ErrorKind::NeedsPod.because("it is too large"));
                }
                File::InMemory(bytes) => bytes.clone(),
                _ => return Err(ErrorKind::Unsupported.because("it is too large to be read into memory")),
            };
            let text = str::from_utf8(&bytes).map_err(|_| ErrorKind::Unsupported.because("it is not UTF-8 text"))?;
            Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
        };
        read.await.map_err(|error| self.failure_of(name, error))
    }

    /// The file's path, after downloading what the cache lacks of it. `None` if there is no such file.
    pub async fn fetch(&self, name: &str, observer: &dyn Observer) -> Result<Option<PathBuf>> {
        let Some(file) = self.files.get(name) else { return Ok(None) };
        let fetch = async {
            let cache = self.cache.as_ref().ok_or_else(|| ErrorKind::Invalid.because("there is no cache folder"))?;
            let path = cache.file(name);
            match file {
                File::Remote { object, range } => {
                    let remote = Remote { store: &*self.store, name, object, range };
                    match remote.is_member() {
                        true => self.download_member(&remote, cache, observer).await?,
                        false => remote.download(&path, observer).await?,
                    }
                }
                File::Unpacked { name, .. } => link(&cache.unpacked(name), &path)?,
                _ => return Err(ErrorKind::Unsupported.because("a model's files do not have such names")),
            }
            Ok(Some(path))
        };
        fetch.await.map_err(|error| self.failure_of(name, error))
    }

    /// The weights are fetched last, and all at once. So the last of them to arrive has its layer checked, with the
    /// least left to fetch.
    async fn download_member(&self, remote: &Remote<'_>, cache: &Cache, observer: &dyn Observer) -> Result<()> {
        let key = &remote.object.key;
        let in_flight = self.in_flight.lock().await.entry(key.clone()).or_default().clone();
        let share = in_flight.read().await;
        // Lets the other fetches take their shares, even if this file is cached.
        tokio::task::yield_now().await;
        remote.download(&cache.file(remote.name), observer).await?;
        drop(share);

        let members = Vec::from_iter(self.files.iter().filter_map(|(name, file)| match file {
            File::Remote { object, range } if object.key == *key => Some((name, range)),
            _ => None,
        }));
        let is_weights = |name: &str| name.ends_with(".safetensors") || name.ends_with(".bin");
        if !is_weights(remote.name) && members.iter().any(|(name, _)| is_weights(name)) {
            return Ok(());
        }
        let Ok(_alone) = in_flight.try_write() else { return Ok(()) };
        let members = members.into_iter().map(|(name, range)| (cache.file(name), range)).collect();
        verify::layer(&*self.store, remote.object, members).await
    }

    fn failure_of(&self, file: &str, error: Error) -> Error {
        failure(&format!("{} of {}", printable(file), self.uri), self.guard.as_ref(), error)
    }

    fn lack_of_config(&self) -> Error {
        let folder = self.files.keys().find_map(|name| name.strip_suffix("/config.json"));
        let (kind, remark) = match (folder, other_format(&self.names())) {
            _ if self.files.is_empty() => (ErrorKind::NotFound, ", nor any other file of a model".to_owned()),
            (Some(folder), _) => {
                (ErrorKind::NotFound, format!(" at its top, but its folder {} has", printable(folder)))
            }
            (None, Some(other)) if !self.has("model.safetensors") => {
                (ErrorKind::Unsupported, format!(". It has {other}"))
            }
            (None, _) => (ErrorKind::NotFound, String::new()),
        };
        kind.because(format!("{} has no {CONFIG}{remark}", self.uri))
    }
}

async fn list(
    uri: &str,
    access: &Access,
    options: &Options<'_>,
    policy: RetryPolicy,
    proxy: Option<&str>,
) -> Result<(Arc<dyn Store>, Files, String)> {
    if options.commit.is_some_and(|commit| !is_sha256(commit)) {
        return Err(ErrorKind::Invalid.because("--revision must be sha256: and 64 digits, as /info gives the commit"));
    }
    let cache_of = |commit: &str| options.cache.map(|root| Cache::new(root, uri, commit));
    let cached = options.commit.and_then(|commit| Some((cache_of(commit)?.listing()?, commit.to_owned())));
    let (scheme, address) = uri.split_once("://").unwrap_or_default();

    if scheme.eq_ignore_ascii_case("s3") {
        let folder = Arc::new(s3::Folder::new(address, access, proxy)?);
        if let Some((files, commit)) = cached {
            return Ok((folder, files, commit));
        }
        let (files, commit) = folder.list(options.commit, policy).await?;
        cache_of(&commit).map(|cache| cache.save_listing(&files)).transpose()?;
        return Ok((folder, files, commit));
    }

    let repository = Arc::new(Repository::new(address, access, proxy)?);
    if let Some((files, commit)) = cached {
        return Ok((repository, files, commit));
    }
    let (manifest, commit) = repository.resolve(options.commit, policy).await?;
    let (store, observer): (Arc<dyn Store>, _) = (repository, options.observer.unwrap_or(&|_, _| ()));
    let Some(cache) = cache_of(&commit) else {
        let keep = Keep::Settings { is_for_tenant: access.is_for_tenant };
        return Ok((store.clone(), oci::files(&store, &manifest, keep, observer).await?, commit));
    };
    if let Some(files) = cache.listing() {
        return Ok((store, files, commit));
    }
    let _lock = Lock::beside(&cache.listing_path(), None, observer).await?;
    let files = match cache.listing() {
        Some(files) => files,
        None => oci::files(&store, &manifest, Keep::Model(cache.clone()), observer).await?,
    };
    cache.save_listing(&files)?;
    Ok((store, files, commit))
}

fn failure(what: &str, guard: Option<&Guard>, error: Error) -> Error {
    let error = if let Some(guard) = guard { guard.explain(error) } else { error };
    error.within(format!("cannot read {what}"))
}

/// The loader tells a file's format by its name. The link is relative, so that the cache can be moved.
fn link(unpacked: &Path, path: &Path) -> Result<()> {
    let shared = unpacked.components().zip(path.components()).take_while(|(one, other)| one == other).count();
    let mut target = PathBuf::from_iter(path.components().skip(shared + 1).map(|_| ".."));
    target.extend(unpacked.components().skip(shared));
    match fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| std::os::unix::fs::symlink(target, path)) {
        Err(cause) if !path.exists() => Err(Error::local(path, cause)),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// A server whose answer to each request is `reply` of the request's head and of its own address.
    async fn serve(mut reply: impl FnMut(&str, &str) -> String + Send + 'static) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let own = address.clone();
        tokio::spawn(async move {
            while let Ok((mut socket, _)) = listener.accept().await {
                let mut head = Vec::new();
                while !head.ends_with(b"\r\n\r\n")
                    && let Ok(byte) = socket.read_u8().await
                {
                    head.push(byte);
                }
                _ = socket.write_all(reply(str::from_utf8(&head).unwrap(), &own).as_bytes()).await;
            }
        });
        address
    }

    fn ok(body: &str) -> String {
        format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
    }

    async fn tenants_error(uri: &str, address: &str) -> Error {
        let endpoint = format!("http://{address}");
        let variables = [("AWS_ENDPOINT_URL", &*endpoint), ("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b")];
        let access = Access::for_tenant(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
        Snapshot::open(uri, &access, &Options::default()).await.err().unwrap()
    }

    #[tokio::test]
    async fn each_kind_of_source_is_read_through_the_guard_for_a_tenant() {
        let address = serve(|_, _| ok(&" ".repeat(guard::MAX_BYTES as usize + 1))).await;
        for uri in ["s3://bucket/model".to_owned(), format!("oci://{address}/model:1")] {
            let error = tenants_error(&uri, &address).await;
            assert_eq!(error.kind, ErrorKind::NeedsPod, "{error}");
        }
    }

    #[tokio::test]
    async fn a_bad_token_is_an_error_even_after_a_good_one() {
        let mut token = "a.b.c";
        let address = serve(move |head, address| match head.starts_with("GET /token") {
            true => ok(&format!(r#"{{"token": "{}"}}"#, std::mem::replace(&mut token, r"x\ny"))),
            false => format!(
                "HTTP/1.1 401 No\r\nconnection: close\r\nwww-authenticate: Bearer realm=\"http://{address}/token\"\r\n\r\n"
            ),
        });
        let address = address.await;
        let error = tenants_error(&format!("oci://{address}/model:1"), &address).await;
        assert!(error.message.contains("control character"), "{error}");
    }
}
