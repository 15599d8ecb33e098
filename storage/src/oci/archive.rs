//! Lists the members of tar layers, and keeps those of compressed ones that will be needed.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use flate2::read::MultiGzDecoder;
use shardwright_download::Observer;
use tar::{Archive, Entries, EntryType};
use tokio::sync::Mutex;

use super::layer::{Compression, Layer, Packing};
use super::reader::{self, Seekable};
use super::tree::{Entry, normalized};
use crate::cache::{self, Cache};
use crate::error::{Error, ErrorKind, Result};
use crate::guard;
use crate::store::{File, Object, Store, is_model_file};

const MAX_MEMBERS: u64 = 20_000;
const MAX_PATH_BYTES: usize = 1024;
const MAX_KEPT_BYTES: u64 = 64 << 20;
/// Enough for a small base image under a small model, or under plain layers.
const MAX_TENANT_UNPACKED_BYTES: u64 = 32 << 20;
/// For the headers of one plain layer, which are read one after another.
const MAX_TENANT_REQUESTS: u64 = 100;

/// What to keep of a compressed layer.
pub enum Keep {
    /// The files that size a model, in memory.
    Settings { is_for_tenant: bool },
    /// All that the loader may ask for, on disk.
    Model(Cache),
}

type Members = Vec<(String, Entry)>;

/// One pass over a manifest's layers. Its limits count them all together.
pub struct Scan {
    store: Arc<dyn Store>,
    filter: Arc<Filter>,
    /// The bytes of compressed layers that have been read. It is locked while one is unpacked, to bound the memory.
    done: Mutex<u64>,
    total: u64,
}

struct Filter {
    keep: Keep,
    /// Members outside this folder are passed over.
    folder: Option<&'static str>,
    members: AtomicU64,
    kept_bytes: AtomicU64,
    unpacked_bytes: AtomicU64,
}

impl Scan {
    pub fn new(store: Arc<dyn Store>, keep: Keep, folder: Option<&'static str>, layers: &[Layer]) -> Result<Self> {
        let compressed = layers.iter().filter(|layer| matches!(layer.packing, Packing::Compressed(_)));
        let total = compressed.fold(0, |total: u64, layer| total.saturating_add(layer.blob.size));
        let filter = Filter { keep, folder, members: 0.into(), kept_bytes: 0.into(), unpacked_bytes: 0.into() };
        // A zstd frame may ask for a window of 128 MiB, however short it is.
        let has_zstd = layers.iter().any(|layer| layer.packing == Packing::Compressed(Compression::Zstd));
        if filter.is_for_tenant() && (has_zstd || total > guard::MAX_BYTES) {
            return Err(needs_pod());
        }
        if total > guard::MAX_BYTES {
            tracing::warn!("reading {} MiB of compressed layers, whose files cannot be listed otherwise", total >> 20);
        }
        Ok(Self { store, filter: filter.into(), done: 0.into(), total })
    }

    /// Reads only the headers of a plain archive.
    pub async fn list(&self, blob: &Object) -> Result<Members> {
        let max_requests = if self.filter.is_for_tenant() { MAX_TENANT_REQUESTS } else { u64::MAX };
        let reader = Seekable::new(self.store.clone(), blob.clone(), max_requests);
        let (filter, object) = (self.filter.clone(), blob.clone());
        off_the_runtime(blob, move || {
            filter.members(Archive::new(reader).entries_with_seek()?, |_, _, member| {
                let start = member.raw_file_position();
                let end = start.checked_add(member.size()).filter(|end| *end <= object.size);
                Ok(File::Remote { object: object.clone(), range: start..end.ok_or(io::ErrorKind::UnexpectedEof)? })
            })
        })
        .await
    }

    pub async fn unpack(&self, blob: &Object, format: Compression, observer: &dyn Observer) -> Result<Members> {
        let mut before = self.done.lock().await;
        let ((sender, received), filter, key) = (reader::channel(), self.filter.clone(), blob.key.replace(':', "-"));
        let members = off_the_runtime(blob, move || {
            let decoder: Box<dyn Read> = match format {
                Compression::Gzip => Box::new(MultiGzDecoder::new(received)),
                Compression::Zstd => Box::new(zstd::Decoder::new(received)?),
            };
            let mut archive = Archive::new(Metered(decoder, &filter));
            let keep = |number, path: &str, member: &mut tar::Entry<_>| {
                filter.keep(format!("{key}-{number}"), path, member.size(), member)
            };
            let members = filter.members(archive.entries()?, keep)?;
            // The digest covers what follows the last member, too.
            io::copy(&mut archive.into_inner(), &mut io::sink())?;
            Ok(members)
        });
        let done = AtomicU64::new(*before);
        let report = |bytes| observer.progress(done.fetch_add(bytes, Relaxed) + bytes, Some(self.total));
        let (sent, members) = tokio::join!(reader::send(&*self.store, blob, sender, report), members);
        *before = done.into_inner();
        // A failed download also fails the decoder, but says better why.
        sent.and(members)
    }
}

impl Filter {
    fn is_for_tenant(&self) -> bool {
        matches!(self.keep, Keep::Settings { is_for_tenant: true })
    }

    /// `file` is given each regular member's number, its path and its contents.
    fn members<R: Read>(
        &self,
        entries: Entries<R>,
        file: impl Fn(usize, &str, &mut tar::Entry<R>) -> io::Result<File>,
    ) -> io::Result<Members> {
        let mut members = Vec::new();
        for (number, member) in entries.enumerate() {
            let mut member = member?;
            let text = |bytes: &[u8]| {
                str::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_PATH_BYTES).map(str::to_owned)
            };
            let path = text(&member.path_bytes()).and_then(|path| normalized(&path));
            let Some(path) = path.filter(|path| self.covers(path)) else { continue };
            let entry = match (member.header().entry_type(), member.link_name_bytes().and_then(|target| text(&target)))
            {
                (EntryType::Regular | EntryType::Continuous, _) => Entry::File(file(number, &path, &mut member)?),
                (EntryType::Symlink, Some(target)) => Entry::Symlink(target),
                (EntryType::Link, Some(target)) => Entry::HardLink(target),
                _ => continue,
            };
            if self.members.fetch_add(1, Relaxed) >= MAX_MEMBERS {
                return Err(io::Error::other(
                    ErrorKind::Unsupported.because(format!("it has over {MAX_MEMBERS} files")),
                ));
            }
            members.push((path, entry));
        }
        Ok(members)
    }

    /// A whiteout at the root may hide the whole folder.
    fn covers(&self, path: &str) -> bool {
        let top = path.split('/').next().unwrap_or_default();
        self.folder.is_none_or(|folder| top == folder || top.starts_with(".wh."))
    }

    fn keep(&self, name: String, path: &str, size: u64, contents: &mut dyn Read) -> io::Result<File> {
        let file_name = path.rsplit('/').next().unwrap_or_default();
        // The hub's cache has the contents in such files, and links to them.
        let may_be_linked = !file_name.contains('.');
        match &self.keep {
            Keep::Model(cache) if is_model_file(path) || may_be_linked => {
                let copy = |file: &mut _| {
                    let mut writer = io::BufWriter::with_capacity(1 << 20, file);
                    io::copy(&mut Damaged(contents), &mut writer).and_then(|_| io::Write::flush(&mut writer))
                };
                cache::write(&cache.unpacked(&name), copy).map_err(io::Error::other)?;
                Ok(File::Unpacked { name, size })
            }
            Keep::Settings { .. }
                if ((path.ends_with(".json") && file_name != "tokenizer.json")
                    || (may_be_linked && size < 1 << 20))
                    && self.reserve(size) =>
            {
                let mut bytes = Vec::new();
                contents.read_to_end(&mut bytes)?;
                Ok(File::InMemory(bytes.into()))
            }
            _ => Ok(File::Skipped),
        }
    }

    fn reserve(&self, size: u64) -> bool {
        let more = |kept: u64| kept.checked_add(size).filter(|kept| *kept <= MAX_KEPT_BYTES);
        self.kept_bytes.fetch_update(Relaxed, Relaxed, more).is_ok()
    }
}

/// Stops a tenant's layer that unpacks to far more than it weighs.
struct Metered<'a, R>(R, &'a Filter);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        if self.1.unpacked_bytes.fetch_add(count as u64, Relaxed) > MAX_TENANT_UNPACKED_BYTES && self.1.is_for_tenant()
        {
            return Err(io::Error::other(needs_pod()));
        }
        Ok(count)
    }
}

/// Marks its errors as the archive's, so that they are not taken for the disk's.
struct Damaged<'a>(&'a mut dyn Read);

impl Read for Damaged<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0
            .read(buffer)
            .map_err(|_| io::Error::other(ErrorKind::Unsupported.because("a compressed layer is damaged")))
    }
}

fn needs_pod() -> Error {
    ErrorKind::NeedsPod.because("its compressed layers have to be read whole")
}

async fn off_the_runtime(
    blob: &Object,
    work: impl FnOnce() -> io::Result<Members> + Send + 'static,
) -> Result<Members> {
    // The library's message is left out, because it quotes the archive.
    let invalid =
        || ErrorKind::Unsupported.because(format!("the layer {} is not the archive that its type says", blob.key));
    let members = tokio::task::spawn_blocking(work).await.unwrap_or_else(|panic| Err(panic.into()));
    members.map_err(|error| Error::find_in(&error).unwrap_or_else(invalid))
}
