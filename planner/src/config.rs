//! A parsed `config.json`.

use std::num::NonZeroU32;
use std::sync::Arc;

use shardwright_ops::{Dtype, KvCacheDtype, Packing, RecurrentHeads};

use crate::family::MAX_POSITIONS;
use crate::fields::{ConfigError, Fields, Parsed};
use crate::json::parse_config;
use crate::lora::LoraConfig;
use crate::models::family_of;
use crate::nearest;
use crate::pooler::{PoolerConfig, Pooling};
use crate::quantization::Quantization;
use crate::quantization_config::Quantized;
use crate::rope::Rope;
use crate::scheme::Scheme;
use crate::spec::{Dimensions, Experts, LayerSpec, Mixer, ModelSpec, Norm, Stack, SublayerNorm};
use crate::speculation::SpeculativeConfig;
use crate::task::Task;

/// A model that the runtime can run. Only [`ModelConfig::parse`] makes one.
///
/// Where layers differ, a field has the first layer's value, and with an encoder and a decoder, the decoder's. A size
/// that is edited after parsing counts in the plan.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelConfig {
    pub hidden: u64,
    /// The width of the MLP, or of one expert.
    pub intermediate: u64,
    pub layers: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_dim: u64,
    pub vocab: u64,
    pub max_positions: u64,
    pub norm_epsilon: f32,
    /// Added to the weights of every norm.
    pub norm_offset: f32,
    pub embedding_scale: f32,
    /// Multiplies the products of queries and keys.
    pub attention_scale: f32,
    /// That of the layers that do not [slide](Self::sliding_at). It has no frequencies if the model has no RoPE.
    pub rope: Rope,
    pub sliding: Option<Sliding>,
    pub activation: Activation,
    /// Those of the first layer that has any.
    pub experts: Option<Experts>,
    pub tied_embeddings: bool,
    pub dtype: Dtype,
    /// The checkpoint is f32, and is narrowed to `dtype` while loading.
    pub stored_as_f32: bool,
    /// Set if all quantised matrices of the checkpoint have one format, and a [`Scheme`] can describe it. It cannot
    /// describe NVFP4 or MXFP4: see [`weight_format`](Self::weight_format).
    pub scheme: Option<Scheme>,
    /// These two are the request's, in the model of a [`Plan`](crate::Plan).
    pub quantization: Option<Quantization>,
    pub kv_cache_dtype: KvCacheDtype,
    /// The checkpoint's own. Set it to serve the model for another; planning refuses one that it cannot do.
    pub task: Task,
    /// Set it to keep room for LoRA adapters.
    pub lora: Option<LoraConfig>,
    pub(crate) speculation: Option<SpeculativeConfig>,
    /// The model or the head that drafts for this one.
    pub(crate) draft: Option<Arc<ModelConfig>>,
    /// It is sized for a runtime that knows only plan version 1.
    pub(crate) is_of_version_1: bool,
    pub(crate) pooler: PoolerConfig,
    pub(crate) quantized: Quantized,
    pub(crate) spec: Arc<ModelSpec>,
    pub(crate) json: Json,
}

/// What an MLP applies to its gate. One that has no variant here is given as `GeluTanh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// GELU, by its approximation with tanh.
    GeluTanh,
}

/// The attention of the layers that see only the latest tokens.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sliding {
    /// How many tokens a query sees, itself included.
    pub window: NonZeroU32,
    pub rope: Rope,
}

/// The text that a model was parsed from. Two texts may give equal models, so it is not compared.
#[derive(Clone, Debug)]
pub(crate) struct Json(pub Arc<str>);

impl PartialEq for Json {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl ModelConfig {
    /// Reads `config.json` as transformers 4 or 5 writes it. Absent fields take transformers' defaults.
    pub fn parse(json: &str) -> Result<Self, ConfigError> {
        Self::parse_as(json, |_, spec| Ok(spec))
    }

    /// `edit` makes a draft head of what the family has read.
    pub(crate) fn parse_as(json: &str, edit: impl FnOnce(&Fields, ModelSpec) -> Parsed<ModelSpec>) -> Parsed<Self> {
        let object = parse_config(json)?;
        let file = Fields::new(&object);
        let family = family_of(&file)?;
        let defaults = (family.defaults)();
        let text_model =
            match family.section.filter(|name| file.get(name).is_some() || file.get("hidden_size").is_none()) {
                Some(section) => file.nested(section)?.ok_or_else(|| file.missing(section))?.or(&defaults),
                None => file.clone().or(&defaults),
            };
        nearest::refuse_missing_features(&text_model)?;
        let mut spec = edit(&text_model, (family.read)(&text_model)?)?;
        let quantized = Quantized::read(&file, &text_model, &mut spec)?;
        let tied_embeddings = match [file.flag("tie_word_embeddings")?, text_model.flag("tie_word_embeddings")?] {
            // Transformers saves Qwen2.5-VL-3B so, and ties it.
            [Some(false), Some(true)] if family.model_type == "qwen2_5_vl" => Some(true),
            // The outer `true` may be only a default, as in Mistral 3, so the checkpoint decides.
            [Some(true), inner] if inner == Some(false) || inner.is_none() && family.model_type == "mistral3" => {
                spec.lm_head.iter_mut().for_each(|head| head.is_tied_if_absent = true);
                Some(false)
            }
            [of_file, of_text_model] => of_file.or(of_text_model),
        };
        let spec = Arc::new(spec);
        // Encoders are published in f32, and gain more from f16's digits than from bf16's range.
        let has_encoder = spec.stacks.len() > 1 || spec.last_stack().embedding_norm.is_some();
        let narrowed = (if has_encoder { Dtype::F16 } else { Dtype::Bf16 }, true);
        let stated = dtype(&file, narrowed)?.or(dtype(&text_model, narrowed)?);
        let (dtype, stored_as_f32) = stated.unwrap_or((narrowed.0, has_encoder));
        let pooler = PoolerConfig::parse(&file)?;

        let Dimensions { hidden, layers, heads, kv_heads, head_dim, vocab, max_positions, .. } = spec.dimensions;
        let kinds = &spec.layers().kinds;
        let attending = || kinds.iter().map(|layer| &layer.mixer).filter(|mixer| mixer.attention_scale().is_some());
        let Some(attention) = attending().next() else {
            return Err(text_model.invalid(
                text_model.either("layers_block_type", text_model.either("hybrid_override_pattern", "layer_types")),
                "must have a layer with attention",
            ));
        };
        let full = attending().find(|each| each.sliding_window().is_none()).unwrap_or(attention);
        let rope = full.rope().cloned().unwrap_or_else(Rope::none);
        let first = kinds.iter().find(|layer| layer.ffn.mlp().is_some()).unwrap_or(&kinds[0]);
        let (norm_epsilon, norm_offset) = match (&first.ffn_norm, first.ffn_norm.before()) {
            (SublayerNorm::Post(norm), _) | (_, Some(Norm::Layer(norm))) => (norm.epsilon, 0.0),
            (SublayerNorm::Output(norm), _) | (_, Some(Norm::Rms(norm))) => (norm.epsilon, norm.offset),
            (_, None) => (0.0, 0.0),
        };
        let model = Self {
            hidden,
            intermediate: first.ffn.mlp().map_or(0, |mlp| mlp.width),
            layers,
            heads,
            kv_heads,
            head_dim,
            vocab,
            max_positions: rope.reach.unwrap_or(0).clamp(max_positions, MAX_POSITIONS),
            norm_epsilon,
            norm_offset,
            embedding_scale: spec.embedding_scale,
            attention_scale: attention.attention_scale().unwrap_or(1.0),
            rope,
            sliding: kinds
                .iter()
                .filter_map(LayerSpec::attention)
                .find_map(|each| Some(Sliding { window: each.sliding_window?, rope: each.rope.clone()? })),
            activation: match first.ffn.mlp().map(|mlp| mlp.activation) {
                Some(shardwright_ops::Activation::Silu) => Activation::Silu,
                _ => Activation::GeluTanh,
            },
            experts: spec.layers().kinds.iter().find_map(|layer| layer.ffn.experts()),
            tied_embeddings: tied_embeddings == Some(true)
                && spec.lm_head.as_ref().is_some_and(|head| !head.is_tied_if_absent)
                && spec.last_stack().draft_head.is_none(),
            dtype,
            stored_as_f32,
            scheme: quantized.scheme(),
            quantization: None,
            kv_cache_dtype: KvCacheDtype::Auto,
            task: own_task(&spec, pooler),
            lora: None,
            speculation: None,
            draft: None,
            is_of_version_1: false,
            pooler,
            quantized,
            spec: spec.clone(),
            json: Json(json.into()),
        };
        match model.packing_problem().filter(|_| model.is_prequantized()) {
            Some(problem) => Err(file.unsupported("quantization_config", problem)),
            None => Ok(model),
        }
    }

    pub fn is_encoder_decoder(&self) -> bool {
        self.spec.stacks.len() > 1
    }

    /// Whether an embedding is to be scaled to length one.
    pub fn normalizes_embeddings(&self) -> bool {
        self.pooler.normalizes
    }

    /// Whether inputs go through a stack whole, in one step. Embedding with a decoder counts too.
    pub(crate) fn has_encoder(&self) -> bool {
        self.is_encoder_decoder() || self.task != Task::Generate
    }

    /// Without its files, sentence-transformers takes a language model's last token, and the mean of any other.
    pub(crate) fn pooling(&self) -> Pooling {
        let head = self.spec.score_head.as_ref().filter(|_| self.task == Task::Rerank);
        let is_language_model = self.spec.lm_head.is_some() && self.spec.last_stack().is_causal;
        let default = if is_language_model { Pooling::Last } else { Pooling::Mean };
        head.map(|head| head.pooling).or(self.pooler.pooling).unwrap_or(default)
    }

    /// The longest context, unless a request asks for more.
    pub(crate) fn default_positions(&self) -> u64 {
        let limit = self.pooler.max_seq_length.filter(|_| self.task != Task::Generate);
        self.max_positions.min(limit.unwrap_or(u64::MAX))
    }

    fn check_task(&self) -> Result<(), String> {
        let problem = match self.task {
            Task::Generate if self.spec.lm_head.is_none() => "it has no language-model head",
            Task::Embed if self.is_encoder_decoder() => "it is an encoder-decoder model",
            Task::Embed if self.recurrent_heads().is_some() => "it has recurrent layers",
            Task::Embed if self.spec.layer_kinds().any(|layer| layer.mixer.shares_kv()) => {
                "its layers share a KV cache"
            }
            Task::Rerank if self.spec.score_head.is_none() => "it is not a classifier with one label",
            _ => return Ok(()),
        };
        let (task, own) = (self.task, own_task(&self.spec, self.pooler));
        Err(format!("task {task} is not possible with this model: {problem}. Its own task is {own}"))
    }

    /// None if the layer attends to the whole context.
    pub fn sliding_at(&self, layer: u64) -> Option<&Sliding> {
        let slides = self.spec.layers().iter().nth(layer as usize)?.mixer.sliding_window().is_some();
        self.sliding.as_ref().filter(|_| slides)
    }

    /// Those of all ranks together, if some layers keep a state for each sequence.
    pub(crate) fn recurrent_heads(&self) -> Option<RecurrentHeads> {
        let heads = |layer: &LayerSpec| if let Mixer::Recurrent(own) = &layer.mixer { Some(own.heads) } else { None };
        self.spec.layer_kinds().find_map(heads)
    }

    pub(crate) fn has_latent_attention(&self) -> bool {
        self.spec.layer_kinds().any(|layer| matches!(layer.mixer, Mixer::Latent(_)))
    }

    /// The same model, to be held in these formats. The error says why it cannot be.
    pub(crate) fn held_as(
        &self,
        quantization: Option<Quantization>,
        kv_cache_dtype: KvCacheDtype,
    ) -> Result<Self, String> {
        self.check_task()?;
        if let Some(lora) = self.lora {
            if self.is_of_version_1 {
                return Err("a runtime that knows only plan version 1 takes no LoRA adapters".to_owned());
            }
            lora.check()?;
        }
        match self.speculation {
            Some(_) if self.is_of_version_1 => {
                return Err("a runtime that knows only plan version 1 cannot speculate".to_owned());
            }
            Some(_) if self.task != Task::Generate => {
                return Err(format!("speculation is for a model that generates, not for task {}", self.task));
            }
            _ => {}
        }
        // A draft's precision does not change the output, so one that cannot be quantised is left as it is.
        let held_draft = |draft: &Arc<Self>| {
            let draft = Self { dtype: self.dtype, ..(**draft).clone() };
            let held = draft.held_as(quantization, kv_cache_dtype).or_else(|_| draft.held_as(None, kv_cache_dtype));
            held.map(Arc::new).map_err(|problem| format!("for the draft model, {problem}"))
        };
        match (quantization, self.packing_problem()) {
            (Some(asked), _) if self.is_prequantized() => Err(format!(
                "quantization {asked} is for 16-bit checkpoints, and this one is already quantised; leave it unset"
            )),
            (Some(asked), Some(problem)) => Err(format!("quantization {asked} is only for {problem}")),
            _ if kv_cache_dtype == KvCacheDtype::Fp8 && self.task != Task::Generate => {
                Err(format!("kvCacheDtype fp8 is not for task {}, which keeps no KV cache; leave it unset", self.task))
            }
            _ if kv_cache_dtype == KvCacheDtype::Fp8 && !self.head_dim.is_multiple_of(16) => {
                Err(format!("kvCacheDtype fp8 needs a head size that is a multiple of 16, not {}", self.head_dim))
            }
            _ => {
                let draft = self.draft.as_ref().map(held_draft).transpose()?;
                Ok(Self { quantization, kv_cache_dtype, draft, ..self.clone() })
            }
        }
    }

    /// The same model, cut down to one layer of each kind.
    pub(crate) fn with_one_layer_of_each_kind(&self) -> Self {
        let cut = |stack: &Stack| Stack { layers: stack.layers.one_of_each_kind(), ..stack.clone() };
        let spec = ModelSpec { stacks: self.spec.stacks.iter().map(cut).collect(), ..(*self.spec).clone() };
        let draft = self.draft.as_ref().map(|draft| Arc::new(draft.with_one_layer_of_each_kind()));
        Self { layers: spec.layers().count() as u64, spec: Arc::new(spec), draft, ..self.clone() }
    }

    fn packing_problem(&self) -> Option<String> {
        let mlps = self.spec.layer_kinds().flat_map(|layer| layer.ffn.mlp().into_iter().chain(layer.ffn.dense()));
        let keys =
            (!self.has_latent_attention()).then_some(("head size times KV heads", self.head_dim * self.kv_heads));
        let mut widths =
            [("hidden size", self.hidden)].into_iter().chain(keys).chain(mlps.map(|mlp| ("MLP width", mlp.width)));
        let (name, width) = widths.find(|(_, width)| !width.is_multiple_of(Packing::LEAST_GROUP))?;
        Some(format!("models whose {name} is a multiple of {}, not {width}", Packing::LEAST_GROUP))
    }
}

fn own_task(spec: &ModelSpec, pooler: PoolerConfig) -> Task {
    let is_embedder = spec.lm_head.is_none() || !spec.last_stack().is_causal || pooler.pooling.is_some();
    match spec.score_head {
        Some(_) => Task::Rerank,
        None if is_embedder && spec.stacks.len() == 1 => Task::Embed,
        None => Task::Generate,
    }
}

/// The format to load, and whether the checkpoint is f32.
fn dtype(fields: &Fields, narrowed: (Dtype, bool)) -> Parsed<Option<(Dtype, bool)>> {
    let field = fields.either("dtype", "torch_dtype");
    match fields.text(field)? {
        None => Ok(None),
        Some("bfloat16") => Ok(Some((Dtype::Bf16, false))),
        Some("float16") => Ok(Some((Dtype::F16, false))),
        Some("float32") => Ok(Some(narrowed)),
        Some(_) => Err(fields.unsupported(field, "bfloat16, float16, float32")),
    }
}
