//! The LoRA adapters that a server should have, and how far it is with each.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The most adapters in one list.
pub const MAX_ADAPTERS: usize = 256;
/// The longest [`AdapterReport::message`].
pub const MAX_ADAPTER_MESSAGE_BYTES: usize = 512;

/// The file of `shardwright serve --lora-modules-file`, whose changes the server follows.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AdapterList {
    pub adapters: Vec<AdapterEntry>,
}

/// It has no `Debug`, because its variables may be credentials.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AdapterEntry {
    /// What requests give as `model`.
    pub name: String,
    /// As the MODEL of `shardwright serve`: an id on the hub, a URI, or a folder.
    pub model: String,
    /// A branch, a tag or a commit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    /// Any text. The report repeats it, and a new one makes the server read the adapter again.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub id: String,
    /// These take the place of the process's own while this adapter is fetched: `HF_TOKEN`, `AWS_REGION` and so on.
    /// An empty one counts as unset.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub variables: BTreeMap<String, String>,
}

/// `GET /adapters` answers with a list of these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AdapterReport {
    pub name: String,
    /// Of the entry that `state` is about.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub id: String,
    pub state: AdapterState,
    /// The commit that was read, if the source has commits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// Why it is not ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AdapterState {
    Loading,
    Ready,
    /// Its files could not be fetched. The server goes on trying.
    Unavailable,
    /// It is for another base, or needs what the server lacks.
    Refused,
}
