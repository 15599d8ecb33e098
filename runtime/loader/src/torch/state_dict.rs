//! Finds the tensors in a pickled state dict. Each is a view of a storage, whose bytes are elsewhere in the file.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype as Type;

use super::pickle::{Global, Id, Object, Pickle};

const MAX_DIMENSIONS: usize = 8;
/// A stride of 0 repeats elements, as in a buffer made by `expand`. This keeps a small file from holding a huge tensor.
const MAX_REPEATED_ELEMENTS: u64 = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub struct Storage {
    pub kind: Type,
    pub elements: u64,
}

impl Storage {
    pub fn element_bytes(&self) -> u64 {
        self.kind.bitsize() as u64 / 8
    }

    pub fn bytes(&self) -> u64 {
        self.elements.saturating_mul(self.element_bytes())
    }
}

/// The offset and the strides count elements.
pub struct View<'a> {
    pub storage: &'a str,
    pub offset: u64,
    pub shape: Vec<u64>,
    pub strides: Vec<u64>,
}

/// Every view lies within its storage.
#[derive(Default)]
pub struct StateDict<'a> {
    pub tensors: BTreeMap<&'a str, View<'a>>,
    pub storages: BTreeMap<&'a str, Storage>,
}

impl<'a> StateDict<'a> {
    pub fn of(pickle: &'a Pickle) -> Result<Self> {
        let mut own = Self::default();
        for [name, value] in pickle.entries(pickle.root).context("it holds no dict of tensors")? {
            let name = pickle.text(*name).context("a key of its dict is not a string")?;
            let (view, storage) = tensor(pickle, *value).with_context(|| format!("{name:?} is not a plain tensor"))?;
            ensure!(view.fits(storage.elements), "it is damaged: tensor {name} does not fit in its storage");
            let known = own.storages.entry(view.storage).or_insert(storage);
            ensure!(*known == storage, "it is damaged: tensor {name} and another disagree on the storage they share");
            ensure!(own.tensors.insert(name, view).is_none(), "it has tensor {name} twice");
        }
        Ok(own)
    }
}

fn tensor(pickle: &Pickle, mut value: Id) -> Option<(View<'_>, Storage)> {
    let arguments = |value, wanted| match pickle.get(value) {
        Object::Call(function, arguments) if *function == wanted => pickle.sequence(*arguments),
        _ => None,
    };
    if let Some([data, ..]) = arguments(value, Global::RebuildParameter) {
        value = *data;
    }
    let [storage, offset, shape, strides, rest @ ..] = arguments(value, Global::RebuildTensor)? else { return None };
    // After `requires_grad` and the hooks may come flags that change the values, such as that they are negated.
    if rest.len() > 2 {
        return None;
    }
    let number = |id: &Id| u64::try_from(pickle.integer(*id)?).ok();
    let numbers = |id: &Id| -> Option<Vec<u64>> {
        pickle.sequence(*id).filter(|all| all.len() <= MAX_DIMENSIONS)?.iter().map(number).collect()
    };

    let Object::Persistent(storage) = pickle.get(*storage) else { return None };
    // The older format adds a field, for a storage that is part of another. It has been `None` since torch 0.4.
    let [_tag, kind, key, _device, elements, part @ ..] = pickle.sequence(*storage)? else { return None };
    let Object::Global(Global::Storage(kind)) = pickle.get(*kind) else { return None };
    let (storage, offset) = (pickle.text(*key)?, number(offset)?);
    let view = View { storage, offset, shape: numbers(shape)?, strides: numbers(strides)? };
    let is_plain = part.first().is_none_or(|part| matches!(pickle.get(*part), Object::None));
    (is_plain && view.shape.len() == view.strides.len())
        .then_some((view, Storage { kind: *kind, elements: number(elements)? }))
}

impl View<'_> {
    /// The stride of a dimension of length 1 can be anything.
    pub fn is_contiguous(&self) -> bool {
        let is_packed = |axis: usize| self.strides[axis] == self.shape[axis + 1..].iter().product::<u64>();
        self.shape.contains(&0) || (0..self.shape.len()).all(|axis| self.shape[axis] == 1 || is_packed(axis))
    }

    fn fits(&self, elements: u64) -> bool {
        let count = self.shape.iter().fold(1, |count: u64, length| count.saturating_mul((*length).max(1)));
        let steps = self.shape.iter().zip(&self.strides);
        let reach = steps.map(|(length, stride)| length.saturating_sub(1).saturating_mul(*stride));
        let is_within = self.shape.contains(&0) || reach.fold(self.offset, u64::saturating_add) < elements;
        is_within && count <= elements.max(MAX_REPEATED_ELEMENTS)
    }
}
