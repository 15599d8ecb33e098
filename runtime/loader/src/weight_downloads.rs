//! Fetches all files of weights at once, and lets the ranks read them as they arrive.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail};
use futures::executor::block_on;
use futures::stream::FuturesUnordered;
use futures::{TryFutureExt, TryStreamExt};
use shardwright_download::{GrowingFile, Observer};
use tokio::sync::watch;

use crate::files::ModelFiles;
use crate::weight_file::WeightFile;

/// What is read through this is unchecked until [`Self::finish`] has returned, and [`Self::was_damaged`] is false.
pub struct WeightDownloads {
    files: Vec<(String, watch::Receiver<Stage>)>,
    was_damaged: Arc<AtomicBool>,
    waiting_readers: AtomicUsize,
}

#[derive(Clone)]
enum Stage {
    /// It is being looked up or hashed, or another process downloads it.
    Pending,
    Arriving(Arc<GrowingFile>),
    Checked(PathBuf),
}

impl WeightDownloads {
    /// The future does the fetching. If it fails or is dropped, so do all reads that wait. `on_progress` gets the bytes
    /// so far and the total of all files together, once each file has been heard of.
    pub fn start<'a>(
        files: &'a ModelFiles,
        names: &'a BTreeSet<String>,
        on_progress: impl Fn(u64, u64) + Send + Sync + 'a,
    ) -> (Arc<Self>, impl Future<Output = Result<()>> + Send + 'a) {
        let stages = Vec::from_iter(names.iter().map(|_| watch::Sender::new(Stage::Pending)));
        let was_damaged = Arc::new(AtomicBool::new(false));
        let downloads = Self {
            files: names.iter().cloned().zip(stages.iter().map(watch::Sender::subscribe)).collect(),
            was_damaged: was_damaged.clone(),
            waiting_readers: 0.into(),
        };
        let fetching = async move {
            let totals = Totals { each: Mutex::new(vec![None; names.len()]), on_progress: &on_progress };
            let fetches = FuturesUnordered::new();
            for (index, (name, stage)) in names.iter().zip(&stages).enumerate() {
                fetches.push(Fetch { files, name, index, stage, totals: &totals, was_damaged: &was_damaged }.run());
            }
            fetches.try_collect().await
        };
        (Arc::new(downloads), fetching)
    }

    /// Blocks until each file can be read from: a safetensors file once it has begun to arrive, and others when whole.
    pub(crate) fn open(&self) -> Result<Vec<WeightFile>> {
        let open = |(name, stage): &(String, watch::Receiver<Stage>)| {
            let can_be_read = |stage: &Stage| match stage {
                Stage::Pending => false,
                Stage::Arriving(file) => file.size().is_some() && !WeightFile::is_torch(name.as_ref()),
                Stage::Checked(_) => true,
            };
            self.waiting_readers.fetch_add(1, SeqCst);
            let stage = block_on(stage.clone().wait_for(can_be_read).map_ok(|stage| stage.clone()));
            self.waiting_readers.fetch_sub(1, SeqCst);
            match stage {
                Ok(Stage::Arriving(file)) => Ok(WeightFile::arriving(name, file)),
                Ok(Stage::Checked(path)) => WeightFile::open(&path),
                _ => bail!("the download of {name} has ended"),
            }
        };
        self.files.iter().map(open).collect()
    }

    /// Blocks until every file is whole and checked, and returns their paths.
    pub fn finish(&self) -> Result<Vec<PathBuf>> {
        let path = |(name, stage): &(String, watch::Receiver<Stage>)| match block_on(
            stage.clone().wait_for(|stage| matches!(stage, Stage::Checked(_))),
        )
        .as_deref()
        {
            Ok(Stage::Checked(path)) => Ok(path.clone()),
            _ => bail!("the download of {name} has ended"),
        };
        self.files.iter().map(path).collect()
    }

    /// Whether a file has failed its check, or another process has taken it over, so that what was read may be wrong.
    pub fn was_damaged(&self) -> bool {
        self.was_damaged.load(SeqCst)
    }

    /// Whether a reader is blocked until more arrives.
    pub fn is_awaited(&self) -> bool {
        let is_awaited = |stage: &Stage| matches!(stage, Stage::Arriving(file) if file.is_awaited());
        self.waiting_readers.load(SeqCst) > 0 || self.files.iter().any(|(_, stage)| is_awaited(&stage.borrow()))
    }
}

/// Adds up the files' progress.
struct Totals<'a> {
    /// Each file's bytes so far, and its total.
    each: Mutex<Vec<Option<(u64, u64)>>>,
    on_progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl Totals<'_> {
    fn set(&self, index: usize, done: u64, total: u64) {
        let mut each = self.each.lock().unwrap_or_else(PoisonError::into_inner);
        each[index] = Some((done, total));
        let add = |sum: (u64, u64), file: &Option<(u64, u64)>| {
            file.map(|(done, total)| (sum.0.saturating_add(done), sum.1.saturating_add(total)))
        };
        if let Some((done, total)) = each.iter().try_fold((0, 0), add) {
            (self.on_progress)(done, total);
        }
    }
}

/// One file's.
struct Fetch<'a> {
    files: &'a ModelFiles,
    name: &'a str,
    index: usize,
    stage: &'a watch::Sender<Stage>,
    totals: &'a Totals<'a>,
    was_damaged: &'a AtomicBool,
}

impl Fetch<'_> {
    async fn run(self) -> Result<()> {
        let path = self.files.require_observed(self.name, &self).await?;
        // Opening the file says what is wrong with it.
        let size = path.metadata().map_or(0, |file| file.len());
        self.totals.set(self.index, size, size);
        self.stage.send_replace(Stage::Checked(path));
        Ok(())
    }
}

impl Observer for Fetch<'_> {
    fn progress(&self, done: u64, total: Option<u64>) {
        self.totals.set(self.index, done, total.unwrap_or(done));
        self.files.report(self.name, done, total);
    }

    fn started(&self, file: Arc<GrowingFile>) {
        if !matches!(self.stage.send_replace(Stage::Arriving(file)), Stage::Pending) {
            self.was_damaged.store(true, SeqCst);
        }
    }

    fn taken_over(&self) {
        self.was_damaged.store(true, SeqCst);
        self.stage.send_replace(Stage::Pending);
    }
}
