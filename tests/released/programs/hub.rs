//! A program that downloads a model.

use std::fmt::Debug;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use shardwright_hub::{Cache, Denial, Error, Hub, Missing, Patience, PinnedConfig, Progress, Snapshot};
use shardwright_hub_standin::StandIn;

const _TRAITS: fn() = || {
    implements!([Cache, Denial, Hub, Missing, Patience, PinnedConfig, Progress, Snapshot]: Clone + Debug + Send + Sync);
    implements!([Denial, Missing, PinnedConfig, Progress]: Eq);
    implements!([Denial, Patience, Progress]: Copy);
    implements!([Denial, Error, Missing]: std::error::Error + Send + Sync + 'static);
};

const _FIELDS: () = {
    has_fields!(Patience { stall: Duration, attempts: u32, first_pause: Duration, longest_pause: Duration });
    let _: fn(String, String) -> PinnedConfig = |commit, json| PinnedConfig { commit, json };
    let _: fn(u64, Option<u64>) -> Progress = |done, total| Progress { done, total };
};

const _FUNCTIONS: () = {
    let _: fn() -> Cache = Cache::from_env;
    let _: fn(PathBuf) -> Cache = Cache::at;
    let _: fn(&'static str) -> Cache = Cache::at;
    let _: fn(&str, Option<String>) -> Result<Hub, Error> = Hub::new;
    let _: fn() -> Result<Hub, Error> = Hub::from_env;
    let _: fn(&Hub, Option<String>) -> Hub = Hub::with_token;
    let _: fn(&Hub, Patience) -> Hub = Hub::with_patience;
    let _: fn(&Snapshot) -> &str = Snapshot::commit;
    let _: fn(&Snapshot) -> &Path = Snapshot::folder;
};

/// Each future is `Send`, so that it can be spawned.
const _ASYNC_FUNCTIONS: fn(&Hub, &Cache, &Snapshot) = |hub, cache, snapshot| {
    fn gives<T>(_: impl Future<Output = Result<T, Error>> + Send) {}
    gives::<PinnedConfig>(hub.config("org/model", "main"));
    gives::<Snapshot>(hub.snapshot(cache, "org/model", "main"));
    gives::<bool>(snapshot.has("config.json"));
    gives::<Option<PathBuf>>(snapshot.fetch("config.json", &|_: Progress| ()));
};

/// With no wildcard, as a user may have written it: a new variant or field would break it.
const _VARIANTS: fn(Error) = |error| match error {
    Error::InvalidId { kind, value, rule } => drop::<(&'static str, String, &'static str)>((kind, value, rule)),
    Error::InvalidEndpoint { cause } => drop::<String>(cause),
    Error::InvalidCertificates => (),
    Error::NotFound { repo, missing } => match missing {
        Missing::Repo => drop::<String>(repo),
        Missing::Revision(name) | Missing::Config(name) | Missing::Unspecified(name) => drop::<String>(name),
    },
    Error::AdapterOnly { repo } => drop::<String>(repo),
    Error::AccessDenied {
        repo,
        denial: Denial::GatedWithoutToken | Denial::GatedForThisToken | Denial::BadToken | Denial::Forbidden,
    } => drop::<String>(repo),
    Error::Unreachable { host, cause, retry_after } => {
        drop::<(String, String, Option<Duration>)>((host, cause, retry_after))
    }
    Error::BadResponse { repo, file, cause } | Error::Corrupt { repo, file, cause } => {
        drop::<[String; 3]>([repo, file, cause])
    }
    Error::DiskFull { folder, needed } => drop::<(PathBuf, Option<u64>)>((folder, needed)),
    Error::Io { path, cause } => drop::<(PathBuf, io::Error)>((path, cause)),
};

#[tokio::test]
async fn a_program_tells_the_hubs_errors_apart() {
    assert!(matches!(Hub::new("not a URL", None), Err(Error::InvalidEndpoint { .. })));

    let stand_in = StandIn::start().unwrap();
    let patience = Patience { attempts: 1, ..Patience::default() };
    let hub = Hub::new(&stand_in.endpoint(), None).unwrap().with_patience(patience);
    let error = hub.config("not/a/repo", "main").await.unwrap_err();
    assert!(matches!(error, Error::InvalidId { kind: "repository id", .. }), "{error}");
    let error = hub.config("org/absent", "main").await.unwrap_err();
    assert!(matches!(error, Error::NotFound { missing: Missing::Repo, .. }), "{error}");
}
