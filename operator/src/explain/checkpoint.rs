//! Reads the config of a model or of its draft model, without starting a Job.

use std::path::Path;

use anyhow::{Result, bail};
use shardwright_crds::InspectedSource;

use crate::inspect::folder;
use crate::source::{Clients, ConfigAccess, FetchedConfig, Reading, Source, about_draft, needs_job};

pub struct Checkpoint<'a> {
    pub source: &'a dyn Source,
    /// The one that it is pinned to.
    pub commit: Option<&'a str>,
    pub reading: Reading,
    /// Of the fields that name it.
    pub digest: String,
    /// What the operator last read, which may be of another source.
    pub known: Option<&'a InspectedSource>,
    /// A local copy, to read instead of the source.
    pub folder: Option<&'a Path>,
}

impl Checkpoint<'_> {
    pub async fn read(self, clients: Clients) -> Result<InspectedSource> {
        let Self { source, commit, reading, digest, known, folder } = self;
        let known = known.filter(|known| known.digest == digest);
        let fetched = match (folder, known, source.config_access(commit, reading, clients)) {
            (Some(path), ..) => folder::read(path, reading)
                .await
                .map(|config| FetchedConfig { commit: commit.map(str::to_owned), config }),
            (None, Some(known), _) => return Ok(known.clone()),
            (None, None, ConfigAccess::Remote(fetch)) => fetch.await,
            (None, None, ConfigAccess::Job) => Err(needs_job()),
        };
        match fetched {
            Ok(FetchedConfig { commit, config }) => {
                Ok(InspectedSource { digest, commit, config, operator_digest: None })
            }
            Err(cause) if cause == needs_job() => {
                let (what, flag) =
                    if reading.draft { ("draft model", "--draft-model-folder") } else { ("model", "--model-folder") };
                bail!("only a pod could read the {what}; give a copy of its JSON files with {flag}")
            }
            Err(cause) if reading.draft => Err(about_draft(cause).into()),
            Err(cause) => Err(cause.into()),
        }
    }
}
