//! Reads one matrix of a quantised checkpoint. The formats differ only in how they lay out the codes (the quantised
//! values), the scales and the zero points.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype as Type;
use shardwright_kernels::{ScaleAndZero, fp8};
use shardwright_planner::{Code, Method, Scheme};

use crate::stored_tensor::{MISMATCH, RemainingTensors, StoredTensor};

/// AWQ packs eight rows into a 32-bit word. Row `i` is in nibble `AWQ_NIBBLES[i]`.
const AWQ_NIBBLES: [u64; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// Name suffixes of tensors that may be left unread: activation and KV cache scales, and copies of the shape.
#[rustfmt::skip]
const UNNEEDED: [&str; 10] = [
    ".input_scale", ".input_zero_point", ".input_global_scale", ".input_scale_ub", "activation_scale",
    ".kv_scale", ".k_scale", ".v_scale", ".q_scale", ".weight_shape",
];
const INPUT_SCALES: Range<f32> = 1e-12..1e12;

pub struct Quantized {
    scheme: Scheme,
    codes: Table,
    scales: Table,
    zeros: Option<Table>,
    input_scale: Option<StoredTensor>,
}

/// A tensor of codes, scales or zero points. Each entry covers `span` (rows, columns) of the matrix.
struct Table {
    tensor: StoredTensor,
    span: (u64, u64),
    is_transposed: bool,
}

/// A rectangle that was read from a [`Table`], as 32-bit words, transposed back if need be.
struct TableSlice {
    words: Vec<u32>,
    span: (u64, u64),
    first_row: u64,
    columns: Range<u64>,
}

impl Quantized {
    /// Removes the tensors whose names start with `module` from `tensors`.
    pub fn take(
        tensors: &mut RemainingTensors,
        module: &str,
        [rows, columns]: [u64; 2],
        scheme: Scheme,
    ) -> Result<Self> {
        let (per_word, group) = (32 / scheme.code.bits(), scheme.block.map_or(columns, |(_, group)| group));
        let mut take = |part: &str| tensors.take(&format!("{module}{part}"));
        let table = |tensor: StoredTensor, span: (u64, u64), is_transposed: bool| {
            let (down, across) = (rows.div_ceil(span.0), columns.div_ceil(span.1));
            let shape = if is_transposed { [across, down] } else { [down, across] };
            tensor.with_shape(&shape).map(|tensor| Table { tensor, span, is_transposed })
        };
        let words =
            |tensor: StoredTensor, span, is_transposed| table(tensor.with_type(Type::I32)?, span, is_transposed);

        let (codes, scales, zeros) = match scheme.method {
            Method::Awq | Method::Gptq { .. } => {
                let span = if scheme.method == Method::Awq { (per_word, 1) } else { (1, per_word) };
                let (codes, zeros) = (words(take("qweight")?, span, true)?, take("qzeros")?);
                (codes, table(take("scales")?, (1, group), true)?, Some(words(zeros, (per_word, group), true)?))
            }
            Method::PackQuantized { symmetric } => {
                let codes = words(take("weight_packed")?, (1, per_word), false)?;
                let zeros = (!symmetric).then(|| words(take("weight_zero_point")?, (per_word, group), false));
                (codes, table(take("weight_scale")?, (1, group), false)?, zeros.transpose()?)
            }
            Method::Fp8 => {
                let codes = table(take("weight")?.with_type(Type::F8_E4M3)?, (1, 1), false)?;
                // Despite its name, `weight_scale_inv` multiplies the codes, as `weight_scale` does.
                let scales = take("weight_scale_inv").or_else(|_| take("weight_scale"))?;
                let has_one = scales.shape.iter().all(|length| *length == 1);
                let span = scheme.block.unwrap_or((if has_one { rows } else { 1 }, columns));
                (codes, table(scales, span, false)?, None)
            }
        };
        scales.tensor.element()?;
        if let Ok(order) = take("g_idx") {
            check_order(&order.with_shape(&[columns])?.with_type(Type::I32)?, group)?;
        }
        let input_scale = take("input_scale").or_else(|_| take("activation_scale")).ok();
        Ok(Self { scheme, codes, scales, zeros, input_scale })
    }

    /// Whether `tensor` can safely be ignored. A checkpoint of floats may have scales for the KV cache too.
    pub fn is_unused(tensor: &StoredTensor, is_quantized: bool) -> Result<bool> {
        // Older quantisers write an all-zero bias for matrices that have none.
        let is_zero = |bytes: Vec<u8>| bytes.iter().all(|byte| *byte == 0);
        Ok(UNNEEDED.iter().any(|ending| tensor.name.ends_with(ending))
            || is_quantized && tensor.name.ends_with(".bias") && is_zero(tensor.read_all()?))
    }

    pub fn codes(&self) -> &StoredTensor {
        &self.codes.tensor
    }

    pub fn code(&self) -> Code {
        self.scheme.code
    }

    pub fn has_one_scale(&self) -> bool {
        self.scales.tensor.shape.iter().all(|length| *length == 1)
    }

    /// The static scale of the input. It is checked here and not at load, as only FP8 products need it.
    pub fn input_scale(&self) -> Result<f32> {
        let tensor = self.input_scale.as_ref();
        let tensor = tensor.with_context(|| format!("{} has no input_scale", self.codes.tensor.name))?;
        let scale = tensor.number()?;
        ensure!(INPUT_SCALES.contains(&scale), "{} is {scale}, which is no usable scale", tensor.name);
        Ok(scale)
    }

    /// Calls `on_row` for each of `rows`, with one code for each column, and a scale and zero point for each `group`
    /// columns.
    pub fn read(
        &self,
        (rows, columns): (Range<u64>, Range<u64>),
        group: u64,
        mut on_row: impl FnMut(&[u8], &[ScaleAndZero]),
    ) -> Result<()> {
        let read = |table: &Table| table.read(&rows, &columns);
        let (all_codes, scales) = (read(&self.codes)?, read(&self.scales)?);
        let zeros = self.zeros.as_ref().map(read).transpose()?;
        let is_valid = scales.words.iter().all(|scale| f32::from_bits(*scale).abs() <= ScaleAndZero::LARGEST_SCALE);
        ensure!(
            is_valid,
            "{} has scales that are NaN or above {}",
            self.scales.tensor.location(),
            ScaleAndZero::LARGEST_SCALE
        );

        let (mut codes, mut scales_and_zeros) = (Vec::new(), Vec::new());
        for row in rows.clone() {
            self.unpack(all_codes.row(row), row, &mut codes);
            let has_nan = self.code() == Code::Fp8 && codes.iter().fold(false, |any, code| any | fp8::is_nan(*code));
            ensure!(!has_nan, "{} has values that are NaN", self.codes.tensor.location());
            scales_and_zeros.clear();
            scales_and_zeros.extend(columns.clone().step_by(group as usize).map(|column| {
                let zero = self.zero(zeros.as_ref().map(|zeros| zeros.at(row, column)), row);
                ScaleAndZero::new(f32::from_bits(scales.at(row, column)), zero)
            }));
            on_row(&codes, &scales_and_zeros);
        }
        Ok(())
    }

    fn unpack(&self, words: &[u32], row: u64, codes: &mut Vec<u8>) {
        codes.clear();
        let bytes: &[u8] = bytemuck::cast_slice(words);
        match (self.scheme.method, self.code()) {
            (Method::Awq, _) => codes.extend(words.iter().map(|word| self.of_row(*word, row))),
            (_, Code::Int4) => codes.extend(bytes.iter().flat_map(|byte| [byte & 0xf, byte >> 4])),
            (_, Code::Int8 | Code::Fp8) => codes.extend(bytes),
        }
    }

    fn zero(&self, word: Option<u32>, row: u64) -> u8 {
        let (ones, middle) = (u32::MAX / u32::from(self.mask()), self.mask() / 2 + 1);
        match (word, self.scheme.method) {
            // GPTQModel 5 writes these without taking one off, although it names the first version of the format.
            (Some(word), _) if self.scheme.is_symmetric && word == ones * u32::from(middle) => middle,
            (Some(word), Method::Gptq { zeros_less_one: true }) => self.of_row(word.wrapping_add(ones), row),
            (Some(word), _) => self.of_row(word, row),
            (None, Method::Fp8) => 0,
            (None, _) => middle,
        }
    }

    /// Extracts the value for `row` from a word that packs several rows.
    fn of_row(&self, word: u32, row: u64) -> u8 {
        let bits = self.code().bits();
        let place = if self.scheme.method == Method::Awq { AWQ_NIBBLES[row as usize % 8] } else { row };
        (word >> (place * bits % 32)) as u8 & self.mask()
    }

    fn mask(&self) -> u8 {
        u8::MAX >> (8 - self.code().bits())
    }
}

/// Rejects a `g_idx` that reorders columns. A checkpoint may use `desc_act` without its config saying so.
fn check_order(order: &StoredTensor, group: u64) -> Result<()> {
    let groups: Vec<u32> = bytemuck::pod_collect_to_vec(&order.read_all()?);
    let in_order = groups.iter().zip(0..).all(|(stored, column)| u64::from(*stored) == column / group);
    ensure!(
        in_order,
        "{MISMATCH}: tensor {} reorders the groups, as with `desc_act`, which is not supported",
        order.name
    );
    Ok(())
}

impl Table {
    fn read(&self, rows: &Range<u64>, columns: &Range<u64>) -> Result<TableSlice> {
        let covering = |range: &Range<u64>, span: u64| range.start / span..range.end.div_ceil(span);
        let (rows, columns) = (covering(rows, self.span.0), covering(columns, self.span.1));
        let (down, across) = if self.is_transposed { (&columns, &rows) } else { (&rows, &columns) };
        let bytes = self.tensor.read(down.clone(), across.clone())?;
        let mut words: Vec<u32> = match self.tensor.element() {
            Ok(floats) => floats.decode(&bytes).into_iter().map(f32::to_bits).collect(),
            Err(_) => bytemuck::pod_collect_to_vec(&bytes),
        };
        if self.is_transposed {
            let width = (across.end - across.start) as usize;
            words = (0..width).flat_map(|start| words[start..].iter().step_by(width).copied()).collect();
        }
        let words_in_row = words.len() as u64 / (rows.end - rows.start);
        Ok(TableSlice {
            words,
            span: self.span,
            first_row: rows.start,
            columns: columns.start..columns.start + words_in_row,
        })
    }
}

impl TableSlice {
    fn row(&self, row: u64) -> &[u32] {
        let width = (self.columns.end - self.columns.start) as usize;
        &self.words[(row / self.span.0 - self.first_row) as usize * width..][..width]
    }

    fn at(&self, row: u64, column: u64) -> u32 {
        self.row(row)[(column / self.span.1 - self.columns.start) as usize]
    }
}
