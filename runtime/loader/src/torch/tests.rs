//! Reads the files in `fixtures/`, which tests/reference/torch_files.py writes, whole and damaged.

use std::fs;
use std::path::Path;

use anyhow::Result;
use proptest::prelude::*;
use safetensors::Dtype as Type;
use tempfile::TempDir;

use super::pickle::Pickle;
use super::state_dict::StateDict;
use crate::stored_tensor::RemainingTensors;
use crate::weight_file::WeightFile;

const FORMATS: [&str; 4] = ["zip.bin", "zip-protocol-4.bin", "old.bin", "old-protocol-4.bin"];

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)).unwrap()
}

fn list(name: &str, bytes: &[u8]) -> Result<RemainingTensors> {
    let folder = TempDir::new()?;
    fs::write(folder.path().join(name), bytes)?;
    RemainingTensors::list(vec![WeightFile::open(&folder.path().join(name))?])
}

fn refusal(bytes: &[u8]) -> String {
    format!("{:#}", list("pytorch_model.bin", bytes).err().unwrap())
}

/// The older format, with `pickle` in place of the state dict.
fn in_old_format(pickle: &[u8]) -> Vec<u8> {
    [b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}.", pickle, b"]."].concat()
}

#[test]
fn every_rectangle_of_every_tensor_is_what_torch_has() {
    let expected = list("a.safetensors", &fixture("expected.safetensors")).unwrap().0;
    for format in FORMATS {
        let own = list(format, &fixture(format)).unwrap().0;
        assert!(own.keys().eq(expected.keys()) && own["position_ids"].is(Type::I64));
        for (own, expected) in own.values().zip(expected.values()) {
            assert_eq!(own.shape, expected.shape);
            assert_eq!(own.element().ok(), expected.element().ok());
            assert_eq!(own.read_all().unwrap(), expected.read_all().unwrap(), "{format}: {}", own.name);
            let (columns, outer) = own.shape.split_last().unwrap_or((&1, &[]));
            let ranges =
                |length: u64| (0..length).flat_map(move |start| (start + 1..=length).map(move |end| start..end));
            for rows in ranges(outer.iter().product()) {
                for columns in ranges(*columns) {
                    let [own, expected] = [own, expected].map(|each| each.read(rows.clone(), columns.clone()).unwrap());
                    assert_eq!(own, expected);
                }
            }
        }
    }
}

#[test]
fn a_file_that_ends_early_is_called_truncated() {
    for whole in FORMATS.map(fixture) {
        for length in (0..whole.len()).step_by(7).chain([whole.len() - 1]) {
            let error = refusal(&whole[..length]);
            assert!(error.contains("pytorch_model.bin") && error.contains("truncated"), "{length}: {error}");
        }
    }
    assert!(refusal(&[&fixture("old.bin")[..], b"x"].concat()).contains("1 bytes more"));
}

#[test]
fn anything_but_plain_tensors_is_refused_by_name() {
    for (pickle, cause) in [
        (&b"cbuiltins\nprint\n)R."[..], "\"builtins.print\""),
        (b"\x8c\x08builtins\x8c\x05print\x93)R.", "never executed"),
        (b"ibuiltins\nprint\n.", "instruction 0x69"),
        (b"].", "no dict of tensors"),
        (b"}\x8c\x05epochK\x03s.", "\"epoch\" is not a plain tensor"),
        (b"X\xff\xff\xff\xff", "the limit is"),
        (b"h\x05.", "damaged"),
    ] {
        let error = refusal(&in_old_format(pickle));
        assert!(error.contains(cause), "{error}");
    }
    assert!(refusal(b"<html>Sign in</html>").contains("not a PyTorch checkpoint"));
    assert!(refusal(b"\x80\x02}.").contains("not a PyTorch checkpoint"));
}

#[test]
fn a_changed_pickle_in_an_archive_fails_its_checksum() {
    let mut bytes = fixture("zip.bin");
    let name = bytes.windows(12).position(|at| at == b"position_ids").unwrap();
    bytes[name] = b'q';
    assert!(refusal(&bytes).contains("checksum"));
}

#[test]
fn a_view_must_fit_in_its_storage() {
    let fits = |offset: &[u8], length: &[u8], stride: &[u8]| {
        let start =
            b"}U\x01actorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x09tQ";
        let pickle = Pickle::read(&[start, offset, length, b"\x85", stride, b"\x85tRs."].concat()[..]).unwrap();
        StateDict::of(&pickle).is_ok()
    };
    let (huge, negative) = (b"\x8a\x08\xff\xff\xff\xff\xff\xff\xff\x7f", b"J\xff\xff\xff\xff");
    assert!(fits(b"K\x02", b"K\x04", b"K\x02") && fits(b"K\x08", b"K\x63", b"K\x00"));
    assert!(!fits(b"K\x03", b"K\x04", b"K\x02") && !fits(b"K\x08", b"K\x02", negative));
    assert!(!fits(b"K\x00", huge, b"K\x00") && !fits(huge, b"K\x04", huge));
}

#[test]
fn depth_takes_no_stack_and_length_has_a_limit() {
    assert!(Pickle::read(&[&b"N"[..], &[0x85; 200_000], b"."].concat()[..]).is_ok());
    let endless = Pickle::read(std::io::BufReader::new(std::io::repeat(b'(')));
    assert!(endless.err().unwrap().to_string().contains("instructions"));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1500, ..shardwright_tests::fuzz::seeded() })]

    #[test]
    fn a_damaged_file_is_refused_or_else_can_be_read(
        format in prop::sample::select(&FORMATS[..]),
        edits in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![any::<u8>(), 0..9u8]), 1..4),
    ) {
        let mut bytes = fixture(format);
        for (at, byte) in edits {
            *at.get_mut(&mut bytes) = byte;
        }
        match list(format, &bytes) {
            Ok(tensors) => prop_assert!(tensors.0.values().all(|tensor| tensor.read_all().is_ok())),
            Err(error) => prop_assert!(error.to_string().contains(format)),
        }
    }

    #[test]
    fn any_instructions_give_no_tensor_without_a_storage(
        instructions in prop::collection::vec(prop::sample::select(vec![
            &b"("[..], b")", b"]", b"}", b"t", b"a", b"e", b"s", b"u", b"b", b"R", b"Q", b"N", b"K\x01", b"U\x01a",
            b"q\x00", b"h\x00", b"\x94", b"\x85", b"\x86", b"\x93", b"\x8a\x00", b"ccollections\nOrderedDict\n",
            b"ctorch._utils\n_rebuild_parameter\n", b"ctorch._utils\n_rebuild_tensor_v2\n",
        ]), 0..12),
    ) {
        if let Ok(pickle) = Pickle::read(&[b"}NN", &instructions.concat()[..], b"."].concat()[..]) {
            prop_assert!(StateDict::of(&pickle).ok().is_none_or(|state| state.tensors.is_empty()));
        }
    }
}
