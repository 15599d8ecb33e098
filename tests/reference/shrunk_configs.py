"""Each family's config in the form that its makers publish, with small numbers.

Every model splits into three shards, some unevenly. Windows and trained lengths are far shorter than the prompts.
"""

from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass
class Shrunk:
    config: Json
    # The middle and the spread of some tensors' values, by a pattern of their names.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    # A pattern of the tensors that published checkpoints keep in float32.
    float32: str = "e_score_correction_bias"
    # The shapes of tensors that published checkpoints have, and transformers skips.
    skipped: dict[str, list[int]] = field(default_factory=dict)
    # Whether a layer's experts are published as one tensor, though transformers would save one for each.
    stacked: bool = False


def named(architecture: str, model_type: str) -> Json:
    return {"architectures": [architecture], "model_type": model_type}


def heads(queries: int, keys: int, size: int) -> Json:
    return {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": size}


def without(config: Json, *fields: str) -> Json:
    return {name: value for name, value in config.items() if name not in fields}


SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
OLD_DTYPE, DTYPE = {"torch_dtype": "bfloat16"}, {"dtype": "bfloat16"}
UNTIED = {"tie_word_embeddings": False}
TEXT: Json = {
    "vocab_size": 312, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "hidden_act": "silu",
    "max_position_embeddings": 256, "rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 2,
}
YARN: Json = {"factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 8.0, "beta_slow": 1.0}
# Past the vocabulary, so that no prompt has one.
MEDIA_TOKENS = {"image_token_id": 400, "video_token_id": 401, "vision_start_token_id": 402, "vision_end_token_id": 403}
# With tied embeddings, a last norm of one sign would make each token predict itself.
TIED = {r"model\.norm\.": (0.0, 2.0), "embed_tokens": (0.0, 0.25)}

DELTA_NET: Json = {
    "num_hidden_layers": 3, "full_attention_interval": 2, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 16,
    "linear_value_head_dim": 32, "linear_num_key_heads": 3, "linear_num_value_heads": 6,
}
QWEN_EXPERTS: Json = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
QWEN_VISION: Json = {
    "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "in_channels": 3, "patch_size": 2,
    "num_position_embeddings": 4, "spatial_merge_size": 2, "temporal_patch_size": 2, "deepstack_visual_indexes": [],
}
QWEN3_5: Json = TEXT | DTYPE | DELTA_NET | {
    "attention_bias": False, "attn_output_gate": True, "layer_types": [LINEAR, FULL, LINEAR],
    "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1000, "partial_rotary_factor": 0.25, "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
QWEN3_5_FLOAT32 = r"A_log|linear_attn\.norm"
QWEN3_VL: Json = TEXT | DTYPE | {
    "attention_bias": False, "rope_theta": 1000,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]},
}


def qwen_with_vision(architecture: str, model_type: str, text: Json) -> Json:
    return named(architecture, model_type) | MEDIA_TOKENS | UNTIED | {
        "text_config": text | {"model_type": f"{model_type}_text"},
        "vision_config": QWEN_VISION | {"model_type": model_type, "out_hidden_size": text["hidden_size"]},
    }


def gemma4(text: Json) -> Json:
    common = without(TEXT, "hidden_act") | DTYPE | {
        "model_type": "gemma4_text", "attention_bias": False, "hidden_activation": "gelu_pytorch_tanh",
        "final_logit_softcapping": 6.0, "sliding_window": 24, "tie_word_embeddings": True, "pad_token_id": 0,
        "vocab_size_per_layer_input": 312,
        "rope_parameters": {
            FULL: {"rope_type": "proportional", "rope_theta": 1000.0, "partial_rotary_factor": 0.25},
            SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        },
    }
    vision = heads(1, 1, 16) | {
        "model_type": "gemma4_vision", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1,
        "patch_size": 2, "position_embedding_size": 4, "standardize": True, "use_clipped_linears": False,
    }
    return named("Gemma4ForConditionalGeneration", "gemma4") | DTYPE | {
        "text_config": common | text, "vision_config": vision, "audio_config": None, "tie_word_embeddings": True,
        "image_token_id": 400, "video_token_id": 401, "audio_token_id": 402,
    }


# Gemma 4 does not scale its attention scores, so its queries must be small.
GEMMA4_RANGES = TIED | {"q_norm": (0.25, 0.125), "layer_scalar": (0.75, 0.25), r"router\.proj": (0.0, 2.0)}


def mistral3(text: Json) -> Json:
    vision = {
        "model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16,
        "num_attention_heads": 1, "image_size": 8, "patch_size": 2, "num_channels": 3,
    }
    return named("Mistral3ForConditionalGeneration", "mistral3") | DTYPE | UNTIED | {
        "text_config": TEXT | {"sliding_window": None} | text, "vision_config": vision, "image_token_index": 400,
        "multimodal_projector_bias": False, "spatial_merge_size": 2, "vision_feature_layer": -1,
    }


SIGMOID_EXPERTS: Json = {
    "n_routed_experts": 6, "num_experts_per_tok": 2, "n_shared_experts": 1, "moe_intermediate_size": 96,
    "n_group": 1, "topk_group": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5,
}
DEEPSEEK: Json = named("DeepseekV3ForCausalLM", "deepseek_v3") | TEXT | UNTIED | SIGMOID_EXPERTS | {
    "num_hidden_layers": 3, "first_k_dense_replace": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid",
    "topk_method": "noaux_tc", "num_attention_heads": 4, "num_key_value_heads": 4, "attention_bias": False,
    "q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32,
    "num_nextn_predict_layers": 0, "ep_size": 1, "rope_theta": 1000,
    "rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
}
NEMOTRON: Json = (
    named("NemotronHForCausalLM", "nemotron_h") | without(TEXT, "hidden_act", "rms_norm_eps") | OLD_DTYPE | UNTIED
    | SIGMOID_EXPERTS | heads(4, 2, 32) | {
        "num_hidden_layers": 5, "layer_norm_epsilon": 1e-5, "norm_eps": 1e-5, "mlp_hidden_act": "relu2",
        "moe_shared_expert_intermediate_size": 128, "mamba_hidden_act": "silu", "mamba_num_heads": 6,
        "mamba_head_dim": 32, "n_groups": 3, "ssm_state_size": 16, "conv_kernel": 4, "expand": 2, "chunk_size": 32,
        "use_conv_bias": True, "use_bias": False, "mlp_bias": False, "attention_bias": False, "mamba_proj_bias": False,
        "mamba_ssm_cache_dtype": "float32", "time_step_min": 0.001, "time_step_max": 0.1, "time_step_floor": 0.0001,
        "rope_theta": 10000, "partial_rotary_factor": 1.0, "sliding_window": None, "residual_in_fp32": False,
    }
)
# A squared activation is large.
NEMOTRON_RANGES = {r"mixer\.(shared_)?experts.*down_proj|mixer\.down_proj": (0.0, 0.03125)}

MODELS = {
    "qwen3-next": Shrunk(
        named("Qwen3NextForCausalLM", "qwen3_next") | TEXT | OLD_DTYPE | UNTIED | DELTA_NET | QWEN_EXPERTS
        | heads(4, 2, 32) | {
            "shared_expert_intermediate_size": 96, "norm_topk_prob": True, "decoder_sparse_step": 1,
            "mlp_only_layers": [], "partial_rotary_factor": 0.5, "rope_theta": 1000, "rope_scaling": None,
            "use_sliding_window": False,
        },
        skipped={"mtp.fc.weight": [96, 192]},
    ),
    "qwen3.5": Shrunk(
        qwen_with_vision(
            "Qwen3_5ForConditionalGeneration", "qwen3_5",
            QWEN3_5 | heads(3, 1, 64) | {
                "num_hidden_layers": 4, "full_attention_interval": 3, "layer_types": [LINEAR, LINEAR, FULL, LINEAR],
                "linear_num_key_heads": 4, "linear_num_value_heads": 12, "linear_key_head_dim": 32,
                "linear_value_head_dim": 16, "mlp_only_layers": [],
            },
        ),
        float32=QWEN3_5_FLOAT32,
    ),
    "qwen3.5-moe": Shrunk(
        qwen_with_vision(
            "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe",
            without(QWEN3_5, "intermediate_size") | heads(4, 2, 64) | QWEN_EXPERTS
            | {"hidden_size": 64, "shared_expert_intermediate_size": 128, "partial_rotary_factor": 0.25},
        ),
        float32=QWEN3_5_FLOAT32,
        skipped={"mtp.fc.weight": [64, 128], "mtp.layers.0.input_layernorm.weight": [64]},
        stacked=True,
    ),
    "gemma4-moe": Shrunk(
        gemma4(heads(6, 3, 32) | {
            "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "global_head_dim": 64,
            "num_global_key_value_heads": 2, "attention_k_eq_v": True, "enable_moe_block": True, "num_experts": 5,
            "top_k_experts": 2, "moe_intermediate_size": 128, "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0, "use_double_wide_mlp": False, "use_bidirectional_attention": "vision",
        }),
        ranges=GEMMA4_RANGES,
    ),
    "gemma4-e2b": Shrunk(
        gemma4(heads(4, 1, 32) | {
            "num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL], "global_head_dim": 64,
            "num_global_key_value_heads": None, "attention_k_eq_v": False, "enable_moe_block": False,
            "num_experts": None, "top_k_experts": None, "intermediate_size": 96, "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "use_bidirectional_attention": None,
        }),
        ranges=GEMMA4_RANGES,
        skipped={"model.language_model.layers.3.self_attn.k_proj.weight": [32, 96]},
    ),
    # With the published sizes of heads, which take kernels of their own.
    "gemma4-12b": Shrunk(
        gemma4(heads(3, 3, 256) | {
            "model_type": "gemma4_unified_text", "layer_types": [SLIDING, FULL], "global_head_dim": 512,
            "num_global_key_value_heads": 1, "attention_k_eq_v": True, "num_kv_shared_layers": 0,
            "use_bidirectional_attention": "vision",
        })
        | named("Gemma4UnifiedForConditionalGeneration", "gemma4_unified")
        | {
            "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
            "audio_config": {"audio_embed_dim": 16},
        },
        ranges=GEMMA4_RANGES | {"q_norm": (0.09375, 0.03125)},
    ),
    "gpt-oss": Shrunk(
        named("GptOssForCausalLM", "gpt_oss") | TEXT | UNTIED | heads(8, 2, 16) | {
            "intermediate_size": 96, "num_local_experts": 5, "num_experts_per_tok": 2, "experts_per_token": 2,
            "attention_bias": True, "layer_types": [SLIDING, FULL], "sliding_window": 24, "swiglu_limit": 7.0,
            "initial_context_length": 64, "rope_theta": 1000,
            "rope_scaling": YARN | {"rope_type": "yarn", "truncate": False},
        },
        # The activation's inputs must often pass the limit.
        ranges={"gate_up_proj$": (0.0, 1.0), "down_proj$": (0.0, 0.015625)},
    ),
    "ministral3": Shrunk(
        mistral3(heads(6, 3, 32) | {
            "model_type": "ministral3",
            "rope_parameters": YARN | {
                "rope_type": "yarn", "type": "yarn", "rope_theta": 1000.0, "mscale": 1.0, "mscale_all_dim": 1.0,
                "factor": 8.0, "original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3,
            },
        }),
    ),
    "mistral3": Shrunk(mistral3(heads(4, 2, 32) | {"model_type": "mistral", "rope_theta": 1000.0})),
    "qwen2.5-vl": Shrunk(
        named("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl") | TEXT | OLD_DTYPE | UNTIED | MEDIA_TOKENS | {
            "num_attention_heads": 6, "num_key_value_heads": 2, "use_sliding_window": False, "sliding_window": 24,
            "max_window_layers": 2, "rope_theta": 1000.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
            "vision_config": {
                "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "in_chans": 3, "patch_size": 2,
                "out_hidden_size": 96, "spatial_merge_size": 2, "temporal_patch_size": 2, "fullatt_block_indexes": [0],
            },
        },
    ),
    "qwen3-vl": Shrunk(qwen_with_vision("Qwen3VLForConditionalGeneration", "qwen3_vl", QWEN3_VL | heads(4, 4, 32))),
    "qwen3-vl-moe": Shrunk(
        qwen_with_vision(
            "Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe",
            QWEN3_VL | heads(4, 2, 32) | QWEN_EXPERTS
            | {"hidden_size": 64, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        ),
    ),
    "kimi-k2.5": Shrunk(
        named("KimiK25ForConditionalGeneration", "kimi_k25") | DTYPE | UNTIED | {
            "bos_token_id": 1, "eos_token_id": 2, "media_placeholder_token_id": 400,
            "text_config": DEEPSEEK | DTYPE | {
                "model_type": "kimi_k2", "num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 3,
                "routed_scaling_factor": 2.827,
            },
            # transformers reads the tower's sizes from other fields than Moonshot's, whose names start with `vt_`.
            "projection_hidden_size": 16,
            "vision_config": {
                "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1,
                "pos_emb_height": 2, "pos_emb_width": 2, "patch_size": 2, "merge_kernel_size": [2, 2],
            },
        },
    ),
    "glm4-moe": Shrunk(
        named("Glm4MoeForCausalLM", "glm4_moe") | TEXT | OLD_DTYPE | UNTIED | SIGMOID_EXPERTS | heads(6, 2, 32) | {
            "num_hidden_layers": 3, "first_k_dense_replace": 1, "attention_bias": True, "use_qk_norm": True,
            "partial_rotary_factor": 0.5, "rope_theta": 1000, "rope_scaling": None, "num_nextn_predict_layers": 1,
        },
        skipped={"model.layers.3.eh_proj.weight": [96, 192], "model.layers.3.input_layernorm.weight": [96]},
    ),
    # Its experts are too narrow to slice, so ranks hold them whole.
    "minimax-m2": Shrunk(
        named("MiniMaxM2ForCausalLM", "minimax_m2") | TEXT | DTYPE | UNTIED | heads(6, 2, 32) | {
            "intermediate_size": 32, "num_local_experts": 7, "num_experts_per_tok": 2, "scoring_func": "sigmoid",
            "use_routing_bias": True, "shared_intermediate_size": 0, "use_qk_norm": True, "qk_norm_type": "per_layer",
            "rotary_dim": 16, "rope_theta": 1000, "attn_type_list": [1, 1], "use_mtp": True, "num_mtp_modules": 3,
            "mtp_transformer_layers": 1,
        },
        float32=r"e_score_correction_bias|\.gate\.weight",
    ),
    "deepseek-v3": Shrunk(
        DEEPSEEK | OLD_DTYPE
        | {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
        | {"num_nextn_predict_layers": 1},
        skipped={"model.layers.3.eh_proj.weight": [96, 192]},
    ),
    "deepseek-v3-plain-queries": Shrunk(
        DEEPSEEK | OLD_DTYPE | {
            "num_hidden_layers": 2, "q_lora_rank": None, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 32,
            "qk_rope_head_dim": 32, "num_attention_heads": 5, "num_key_value_heads": 5, "n_shared_experts": 2,
            "norm_topk_prob": False, "routed_scaling_factor": 1.0, "rope_scaling": None,
        },
    ),
    # With the published size of the latent.
    "glm4-moe-lite": Shrunk(
        without(DEEPSEEK, "scoring_func", "moe_layer_freq", "ep_size") | DTYPE
        | named("Glm4MoeLiteForCausalLM", "glm4_moe_lite") | {
            "num_hidden_layers": 2, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 48,
            "v_head_dim": 64, "routed_scaling_factor": 1.8, "partial_rotary_factor": 1.0, "rope_scaling": None,
        },
        ranges={"kv_b_proj": (0.0, 0.0625)},
    ),
    "nemotron-h": Shrunk(
        NEMOTRON | {"hybrid_override_pattern": "MEM*-"},
        ranges=NEMOTRON_RANGES,
        float32=r"e_score_correction_bias|\.gate\.weight",
    ),
    "nemotron-h-latent": Shrunk(
        NEMOTRON | {
            "hybrid_override_pattern": "M*EME", "moe_latent_size": 64, "mamba_num_heads": 8, "mamba_head_dim": 16,
            "n_groups": 4, "ssm_state_size": 32,
        },
        ranges=NEMOTRON_RANGES,
        float32=r"e_score_correction_bias|\.gate\.weight",
        skipped={"mtp.layers.0.eh_proj.weight": [96, 192]},
    ),
    "gemma2": Shrunk(
        named("Gemma2ForCausalLM", "gemma2") | TEXT | OLD_DTYPE | heads(4, 2, 32) | {
            "num_hidden_layers": 3, "hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh",
            "attn_logit_softcapping": 4.0, "final_logit_softcapping": 6.0, "query_pre_attn_scalar": 24,
            "sliding_window": 24, "sliding_window_size": 24, "cache_implementation": "hybrid", "rope_theta": 1000.0,
            "attention_bias": False, "pad_token_id": 0,
        },
        ranges=TIED | {r"model\.norm\.": (-1.0, 2.0)},
    ),
    "granite": Shrunk(
        named("GraniteForCausalLM", "granite") | TEXT | OLD_DTYPE | {
            "num_attention_heads": 6, "num_key_value_heads": 3, "attention_bias": False, "mlp_bias": False,
            "attention_multiplier": 0.1875, "embedding_multiplier": 3.0, "residual_multiplier": 0.6,
            "logits_scaling": 2.0, "tie_word_embeddings": True, "rope_theta": 1000.0, "rope_scaling": None,
        },
        ranges=TIED | {r"model\.norm\.": (0.0, 4.0)},
    ),
    "olmo3": Shrunk(
        named("Olmo3ForCausalLM", "olmo3") | TEXT | DTYPE | UNTIED | {
            "num_attention_heads": 6, "num_key_value_heads": 2, "num_hidden_layers": 3, "attention_bias": False,
            "layer_types": [SLIDING, FULL, SLIDING], "sliding_window": 24, "pad_token_id": 0,
            # Given this form of config, transformers 5.27 uses this base in the sliding layers whatever it says.
            "rope_theta": 500000,
            "rope_scaling": YARN | {"rope_type": "yarn", "attention_factor": 1.25},
        },
    ),
}
