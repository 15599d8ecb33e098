//! Writes a checkpoint as `torch.save` did before PyTorch 1.6, which is how many encoder-decoder models are published.

use tempfile::TempDir;

use crate::checkpoint::{Dtype, RawTensor, Tensor, TinyModel, encode};

/// Three pickles: the magic number, the format's version, and facts of the machine, which readers ignore.
const HEADER: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}.";

impl TinyModel {
    /// Like [`Self::in_folder`], with `pytorch_model.bin` in float32 in place of `model.safetensors`. As in torch's
    /// files, the `tied` names share the storage of the tensor `shared`.
    pub fn pickled_in_folder(&self, shared: &str, tied: &[&str]) -> TempDir {
        let folder = self.in_folder();
        std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        std::fs::write(folder.path().join("pytorch_model.bin"), self.pickled(Dtype::F32, shared, tied)).unwrap();
        folder
    }

    pub(crate) fn pickled(&self, dtype: Dtype, shared: &str, tied: &[&str]) -> Vec<u8> {
        let mut storages = self.raw.clone();
        for (name, Tensor { shape, values }) in &self.tensors {
            storages.insert(name.clone(), RawTensor { dtype, shape: shape.clone(), bytes: encode(dtype, values) });
        }
        let own = storages.keys().map(|name| (name.as_str(), name.as_str()));
        let mut state_dict = b"\x80\x02ccollections\nOrderedDict\n)R(".to_vec();
        for (name, storage) in own.chain(tied.iter().map(|name| (*name, shared))) {
            state_dict.extend([string(name), tensor(storage, &storages[storage])].concat());
        }
        let storage_keys = Vec::from_iter(storages.keys().flat_map(|name| string(name)));
        let mut file = [HEADER, &state_dict, b"u.\x80\x02](", &storage_keys, b"e."].concat();
        for RawTensor { shape, bytes, .. } in storages.values() {
            file.extend((shape.iter().product::<usize>() as u64).to_le_bytes());
            file.extend(bytes);
        }
        file
    }
}

/// `_rebuild_tensor_v2(storage, 0, shape, strides, False, OrderedDict())`
fn tensor(storage: &str, RawTensor { dtype, shape, .. }: &RawTensor) -> Vec<u8> {
    let class = match dtype {
        Dtype::F32 => "Float",
        Dtype::F16 => "Half",
        Dtype::I64 => "Long",
        Dtype::BOOL => "Bool",
        _ => panic!("{dtype} cannot be pickled"),
    };
    let (class, elements) = (format!("ctorch\n{class}Storage\n").into_bytes(), integer(shape.iter().product()));
    let persistent_id = tuple([string("storage"), class, string(storage), string("cpu"), elements, b"N".to_vec()]);
    let strides = (1..=shape.len()).map(|axis| integer(shape[axis..].iter().product()));
    let layout = [integer(0), tuple(shape.iter().copied().map(integer)), tuple(strides)].concat();
    [b"ctorch._utils\n_rebuild_tensor_v2\n(", &persistent_id[..], b"Q", &layout, b"\x89ccollections\nOrderedDict\n)RtR"]
        .concat()
}

fn string(text: &str) -> Vec<u8> {
    [&b"X"[..], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
}

fn integer(value: usize) -> Vec<u8> {
    [&b"J"[..], &(value as u32).to_le_bytes()].concat()
}

fn tuple(items: impl IntoIterator<Item = Vec<u8>>) -> Vec<u8> {
    [b'('].into_iter().chain(items.into_iter().flatten()).chain([b't']).collect()
}
