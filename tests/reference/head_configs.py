"""Models with draft heads, each in the form that its makers publish, with small numbers."""

from dataclasses import dataclass, field, replace

from shrunk_configs import FULL, LINEAR, MODELS, OLD_DTYPE, SLIDING, TEXT, UNTIED, Json, Shrunk, named, without

# The only tokens that a model or a head can choose, so that a random head is often right. Each is in another shard.
WINNERS = [40, 151, 289]
# What a head with a small vocabulary can choose from.
DRAFT_VOCABULARY = list(range(1, 300, 3))


@dataclass
class Mtp:
    model: Shrunk
    # The start of the names of each of its layers, and that of a layer of the model with the same tensors.
    layers: dict[str, str]
    fc: str
    norms: list[str]
    # Tensors that repeat the model's, which no loader uses.
    copies: list[str] = field(default_factory=list)


@dataclass
class Eagle3:
    target: str
    config: Json
    # The layers of the target whose inputs it reads.
    reads: tuple[int, int, int]
    layer: str = "midlayer."
    has_embedding: bool = False


def changed(name: str, **fields: object) -> Shrunk:
    model = MODELS[name]
    if "text_config" in model.config:
        fields = {"text_config": model.config["text_config"] | fields}
    return replace(model, config=model.config | fields, skipped={})


def like_deepseek(name: str, **fields: object) -> Mtp:
    model = changed(name, num_hidden_layers=2, num_nextn_predict_layers=1, **fields)
    own = "model.layers.2."
    norms = [f"{own}{norm}.weight" for norm in ("enorm", "hnorm", "shared_head.norm")]
    copies = [f"{own}embed_tokens.weight", f"{own}shared_head.head.weight"]
    return Mtp(model, {own: "model.layers.1."}, f"{own}eh_proj.weight", norms, copies)


def like_qwen(name: str, base: str, **fields: object) -> Mtp:
    model = changed(name, num_hidden_layers=2, full_attention_interval=2, **fields)
    norms = [f"mtp.{norm}.weight" for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")]
    return Mtp(model, {"mtp.layers.0.": f"{base}layers.1."}, "mtp.fc.weight", norms)


# Every token takes all experts, so that no rounding can change the routing.
ALL_EXPERTS: Json = {"n_routed_experts": 3, "num_experts_per_tok": 3, "n_group": 1, "topk_group": 1}
ALL_QWEN_EXPERTS: Json = {"num_experts": 3, "num_experts_per_tok": 3}

MTP = {
    "deepseek-v3": like_deepseek("deepseek-v3", **ALL_EXPERTS),
    "glm4-moe": like_deepseek("glm4-moe", **ALL_EXPERTS),
    "glm4-moe-lite": like_deepseek("glm4-moe-lite", **ALL_EXPERTS),
    "qwen3-next": like_qwen("qwen3-next", "model.", **ALL_QWEN_EXPERTS),
    "qwen3.5": like_qwen("qwen3.5", "model.language_model.", layer_types=[LINEAR, FULL]),
    "qwen3.5-moe": like_qwen("qwen3.5-moe", "model.language_model.", layer_types=[LINEAR, FULL], **ALL_QWEN_EXPERTS),
    "nemotron-h": Mtp(
        changed(
            "nemotron-h-latent", hybrid_override_pattern="M*E", num_hidden_layers=3, num_nextn_predict_layers=1,
            mtp_hybrid_override_pattern="*E", **ALL_EXPERTS,
        ),
        {"mtp.layers.0.": "backbone.layers.1.", "mtp.layers.1.": "backbone.layers.2."},
        "mtp.layers.0.eh_proj.weight",
        [f"mtp.layers.{norm}.weight" for norm in ("0.enorm", "0.hnorm", "1.final_layernorm")],
    ),
}

LLAMA: Json = (
    named("LlamaForCausalLM", "llama") | TEXT | OLD_DTYPE | UNTIED
    | {"num_attention_heads": 3, "num_key_value_heads": 3, "rope_theta": 1000.0}
)
# With fewer layers, those that a head reads by default would not be three in rising order.
DEEP = Shrunk(LLAMA | {"num_hidden_layers": 7, "intermediate_size": 96}, ranges={"[qk]_proj": (0.0, 0.125)})
TARGETS = {
    "llama": DEEP,
    # Every layer slides, but the head attends to the whole sequence.
    "mistral": replace(DEEP, config=DEEP.config | named("MistralForCausalLM", "mistral") | {"sliding_window": 8}),
    "gpt-oss": changed(
        "gpt-oss", num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2, num_local_experts=2, num_experts_per_tok=2
    ),
}

LAYER: Json = LLAMA | {"num_hidden_layers": 1, "num_attention_heads": 6}
SMALL_VOCABULARY: Json = {"draft_vocab_size": len(DRAFT_VOCABULARY)}
# The authors' configs have no base for RoPE, and a length that is far less than the model's.
AUTHORS: Json = (
    without(LAYER, "rope_theta") | SMALL_VOCABULARY
    | {"torch_dtype": "float16", "max_position_embeddings": 16, "pad_token_id": 0}
)
SPECFORGE: Json = LAYER | named("LlamaForCausalLMEagle3", "llama")

EAGLE3 = {
    "eagle3": Eagle3("llama", AUTHORS, (2, 3, 4)),
    "eagle3-narrow": Eagle3(
        "llama",
        AUTHORS | {"hidden_size": 64, "target_hidden_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2},
        (2, 3, 4),
        has_embedding=True,
    ),
    "eagle3-specforge": Eagle3(
        "gpt-oss",
        SPECFORGE | SMALL_VOCABULARY
        | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "use_aux_hidden_state": True}},
        (1, 2, 3),
    ),
    "eagle3-whole-vocabulary": Eagle3("mistral", SPECFORGE, (2, 3, 4)),
    "eagle3-speculators": Eagle3(
        "llama",
        SMALL_VOCABULARY | OLD_DTYPE | {
            "architectures": ["Eagle3Speculator"], "speculators_model_type": "eagle3", "has_no_defaults_at_init": False,
            "speculators_config": {"algorithm": "eagle3", "default_proposal_method": "greedy"},
            "transformer_layer_config": without(LAYER, "architectures", "torch_dtype", "tie_word_embeddings"),
            "norm_before_residual": True, "target_hidden_size": None, "eagle_aux_hidden_state_layer_ids": [0, 3, 6],
            "embed_requires_grad": True,
        },
        (0, 3, 6),
        layer="layers.0.",
        has_embedding=True,
    ),
}
