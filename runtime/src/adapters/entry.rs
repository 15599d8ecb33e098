//! From an adapter's entry to its source, and to its report.

use shardwright_loader::{AdapterSource, HubOptions};
use shardwright_protocol::{AdapterEntry, AdapterReport, AdapterState, MAX_ADAPTER_MESSAGE_BYTES};

/// The adapters that are fetched at once.
pub const FETCHES: usize = 8;
pub const NO_ROOM: &str = "the plan has no room for adapters (maxLoras and maxLoraRank)";

/// `of_base` gives the cache and the token. The base's revision is not the adapter's.
pub fn source(entry: &AdapterEntry, of_base: HubOptions) -> AdapterSource {
    let options = HubOptions { revision: entry.revision.clone(), variables: entry.variables.clone(), ..of_base };
    AdapterSource { model: entry.model.clone(), options }
}

pub fn report(entry: &AdapterEntry, state: AdapterState, commit: Option<String>, cause: Option<&str>) -> AdapterReport {
    // A cause may quote an adapter's files.
    let printable = cause.map(|cause| cause.replace(char::is_control, " "));
    let message = printable.map(|cause| cause[..cause.floor_char_boundary(MAX_ADAPTER_MESSAGE_BYTES)].to_owned());
    AdapterReport { name: entry.name.clone(), id: entry.id.clone(), state, commit, message }
}
