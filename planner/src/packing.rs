//! How each matrix is held on a device: as the checkpoint has it, or as a request asks.

use shardwright_ops::{Code, Dtype, Encoding, Encodings, Packing};

use crate::config::ModelConfig;
use crate::format::{Format, Formats};
use crate::parameter::{Axis, Parameter};
use crate::quantization::Quantization;
use crate::scheme::{Method, Scheme};
use crate::task::Task;

/// What the embedding and the head get while loading. They suffer more from 4 bits than the layers do.
const VOCABULARY: Quantization = Quantization::Int8;

impl ModelConfig {
    /// The name of the format in which the layers' weights are held: `mixed` if the quantised ones have several.
    pub fn weight_format(&self) -> &'static str {
        let mut names = self.layer_encodings().map(|encoding| match encoding {
            Encoding::Int4 | Encoding::SymmetricInt4 => "int4",
            Encoding::Int8 => "int8",
            Encoding::Fp8 => "fp8",
            Encoding::Nvfp4 => "nvfp4",
            Encoding::Mxfp4 => "mxfp4",
        });
        let first = names.next().unwrap_or(self.dtype.name());
        if names.all(|name| name == first) { first } else { "mixed" }
    }

    pub fn has_packed_weights(&self) -> bool {
        !self.encodings().is_empty()
    }

    /// Those that a device needs kernels for.
    pub(crate) fn encodings(&self) -> Encodings {
        self.layer_encodings().chain(self.quantization.and(Some(VOCABULARY.packing().encoding))).collect()
    }

    /// Whether the checkpoint has quantised matrices.
    pub(crate) fn is_prequantized(&self) -> bool {
        !self.checkpoint_formats().is_empty()
    }

    /// Every format that the checkpoint's matrices have, once.
    pub(crate) fn checkpoint_formats(&self) -> Vec<Format> {
        self.edited_format().map_or_else(|| self.quantized.formats.clone(), Vec::from_iter)
    }

    /// How the checkpoint stores `parameter`. None if as floats, or if it is loaded at 16 bits anyway. `formats` are
    /// those of its layer, or else `quantized.head`.
    pub(crate) fn format(&self, formats: &Formats, parameter: &Parameter) -> Option<Format> {
        match self.edited_format() {
            Some(edited) => edited.filter(|_| !parameter.stays_at_16_bits() && !is_vocabulary(parameter)),
            None => formats.of(parameter),
        }
    }

    /// For any parameter, whose columns come in runs of `unit`. It does not depend on the split, so neither do the
    /// quantised values.
    pub(crate) fn packing(&self, formats: &Formats, parameter: &Parameter, unit: u64) -> Option<Packing> {
        let Packing { encoding, group } = match self.format(formats, parameter) {
            Some(format) => self.packing_of(format),
            None if parameter.stays_at_16_bits() => return None,
            None if is_vocabulary(parameter) => self.quantization.and(Some(VOCABULARY))?.packing(),
            None => self.quantization?.packing(),
        };
        Packing::dividing(encoding, &[group, unit, self.largest_group()])
    }

    /// The columns of a layer's `parameter` can be split at multiples of this, in every layer that has it. None if it
    /// is packed in none.
    pub(crate) fn column_group(&self, parameter: &Parameter, unit: u64) -> Option<u64> {
        let formats = self.spec.stacks.iter().flat_map(|stack| &stack.layers.formats);
        formats.filter_map(|formats| Some(self.packing(formats, parameter, unit)?.group)).max()
    }

    fn packing_of(&self, format: Format) -> Packing {
        let method = Method::PackQuantized { symmetric: true };
        let is_symmetric_int4 =
            |scheme: Scheme| (scheme.method, scheme.code, scheme.block) == (method, Code::Int4, Some((1, 32)));
        // In groups this small, a whole word for each scale adds a ninth to the size, as it does in the releases.
        if format.scheme().is_some_and(is_symmetric_int4) && self.dtype == Dtype::Bf16 && !self.is_of_version_1 {
            return Packing { encoding: Encoding::SymmetricInt4, ..format.packing() };
        }
        format.packing()
    }

    fn layer_encodings(&self) -> impl Iterator<Item = Encoding> {
        let stored = self.checkpoint_formats().into_iter().map(|format| self.packing_of(format));
        stored.chain(self.quantization.map(Quantization::packing)).map(|packing| packing.encoding)
    }

    /// A program may change `scheme` after parsing. It then counts for every layer.
    fn edited_format(&self) -> Option<Option<Format>> {
        (self.scheme != self.quantized.scheme()).then_some(self.scheme.map(Format::Scheme))
    }

    /// Embeddings are stored, and compared with those of other servers, so they are worth the finest groups.
    fn largest_group(&self) -> u64 {
        if self.quantization.is_some() && self.task != Task::Generate {
            Packing::LEAST_GROUP
        } else {
            Packing::GROUPS[0]
        }
    }
}

fn is_vocabulary(parameter: &Parameter) -> bool {
    matches!(parameter.0[0].rows[..], [Axis::Vocab | Axis::DraftVocab])
}
