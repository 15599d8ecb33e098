//! Lists the tensors of a file that `torch.save` wrote, in its zip format or in the one from before torch 1.6.

mod pickle;
mod state_dict;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Seek};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};
use rawzip::{CompressionMethod, ZipArchive};

use self::pickle::Pickle;
use self::state_dict::{StateDict, View};
use crate::local_file::ensure_holds;
use crate::tensor_info::TensorInfo;

/// The older format's first two pickles.
const MAGIC_NUMBER: i128 = 0x1950a86a20f9469cfc6c;
const VERSION: i128 = 1001;
const MAX_RECORDS: usize = 1 << 18;
const MAX_RECORD_NAME_BYTES: usize = 256;
const BIG_ENDIAN: &str = "it was saved on a big-endian machine";

/// Where the bytes of each storage start.
type Offsets<'a> = HashMap<&'a str, u64>;

pub fn tensors(file: &File, size: u64) -> Result<Vec<TensorInfo>> {
    let mut start = [0; 2];
    ensure_holds(size, 2)?;
    file.read_exact_at(&mut start, 0)?;
    match &start {
        b"PK" => from_zip(file, size),
        [0x80, 2..=5] => from_pickles(file, size),
        _ => bail!("it is not a PyTorch checkpoint"),
    }
}

/// A stored file of the archive.
struct Record {
    offset: u64,
    bytes: u64,
    crc: u32,
}

/// The archive has one folder, with the pickle in `data.pkl` and each storage in `data/`.
fn from_zip(file: &File, size: u64) -> Result<Vec<TensorInfo>> {
    let records = records(file, size)?;
    let record = |name: &str| records.get(name.as_bytes()).with_context(|| format!("its archive has no {name}"));
    let read = |name: &str| {
        let Record { offset, bytes, crc } = *record(name)?;
        ensure!(bytes <= pickle::MAX_BYTES, "its {name} has {bytes} bytes, and the limit is {}", pickle::MAX_BYTES);
        let mut contents = vec![0; bytes as usize];
        file.read_exact_at(&mut contents, offset)?;
        // torch can be told to write no checksums, and then writes zeros.
        ensure!(crc == 0 || crc == rawzip::crc32(&contents), "it is damaged: its {name} fails its checksum");
        Ok(contents)
    };
    ensure!(record("byteorder").is_err() || read("byteorder")? == b"little", BIG_ENDIAN);

    let pickle = Pickle::read(&read("data.pkl")?[..])?;
    let (state, mut offsets) = (StateDict::of(&pickle)?, Offsets::new());
    for (key, storage) in &state.storages {
        let Record { offset, bytes, .. } = *record(&format!("data/{key}"))?;
        ensure!(bytes == storage.bytes(), "it is damaged: data/{key} has {bytes} bytes, not {}", storage.bytes());
        offsets.insert(key, offset);
    }
    place(&state, &offsets)
}

/// By their names within the archive's folder.
fn records(file: &File, size: u64) -> Result<HashMap<Vec<u8>, Record>> {
    const DAMAGED: &str = "its zip archive is truncated or damaged";
    let (mut buffer, mut records) = (vec![0; rawzip::RECOMMENDED_BUFFER_SIZE], HashMap::new());
    let archive = ZipArchive::from_file(file.try_clone()?, &mut buffer).context(DAMAGED)?;
    let mut entries = archive.entries(&mut buffer);
    while let Some(entry) = entries.next_entry().context(DAMAGED)? {
        let path = entry.file_path();
        let name = path.as_bytes().splitn(2, |byte| *byte == b'/').last().unwrap_or_default();
        ensure!(name.len() <= MAX_RECORD_NAME_BYTES, DAMAGED);
        ensure!(records.len() < MAX_RECORDS, "its archive has more than {MAX_RECORDS} files");
        ensure!(
            entry.compression_method() == CompressionMethod::STORE,
            "its archive is compressed, as torch never writes it; convert the weights to safetensors"
        );
        let (offset, end) = archive.get_entry(entry.wayfinder()).context(DAMAGED)?.compressed_data_range();
        ensure!(offset <= end && end <= size, DAMAGED);
        records.insert(name.to_vec(), Record { offset, bytes: end - offset, crc: entry.crc32() });
    }
    Ok(records)
}

/// Five pickles: the magic number, the version, the machine, the state dict, and the order of the storages. Then each
/// storage, after its number of elements.
fn from_pickles(file: &File, size: u64) -> Result<Vec<TensorInfo>> {
    let mut input = BufReader::new(file);
    for expected in [MAGIC_NUMBER, VERSION] {
        let number = Pickle::read(&mut input)?;
        ensure!(number.integer(number.root) == Some(expected), "it is a pickle, but not a PyTorch checkpoint");
    }
    let machine = Pickle::read(&mut input)?;
    let is_big =
        |[key, value]: &[_; 2]| machine.text(*key) == Some("little_endian") && machine.integer(*value) == Some(0);
    ensure!(!machine.entries(machine.root).is_some_and(|entries| entries.iter().any(is_big)), BIG_ENDIAN);

    let pickle = Pickle::read(&mut input)?;
    let (state, order) = (StateDict::of(&pickle)?, Pickle::read(&mut input)?);
    let (mut position, mut offsets) = (input.stream_position()?, Offsets::new());
    const DAMAGED: &str = "its list of storages is damaged";
    for key in order.sequence(order.root).context(DAMAGED)? {
        let (key, storage) = order.text(*key).and_then(|key| state.storages.get_key_value(key)).context(DAMAGED)?;
        let (mut elements, end) = ([0; 8], (position + 8).saturating_add(storage.bytes()));
        ensure_holds(size, end)?;
        file.read_exact_at(&mut elements, position)?;
        ensure!(u64::from_le_bytes(elements) == storage.elements, "it is damaged at byte {position}");
        offsets.insert(key, position + 8);
        position = end;
    }
    ensure!(position == size, "it has {} bytes more than its pickle describes", size.saturating_sub(position));
    place(&state, &offsets)
}

fn place(state: &StateDict, offsets: &Offsets) -> Result<Vec<TensorInfo>> {
    let place = |(name, view): (&&str, &View)| {
        let start = offsets.get(view.storage).with_context(|| format!("it lacks the storage of tensor {name}"))?;
        let storage = state.storages[view.storage];
        Ok(TensorInfo {
            name: (*name).into(),
            kind: storage.kind,
            shape: view.shape.clone(),
            strides: (!view.is_contiguous()).then(|| view.strides.clone()),
            // An empty tensor may start anywhere.
            offset: start + view.offset.min(storage.elements) * storage.element_bytes(),
        })
    };
    state.tensors.iter().map(place).collect()
}
