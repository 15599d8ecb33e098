"""Times Llama on random weights in plain PyTorch: eager, with a KV cache, one sequence at a time.

usage: plain_pytorch.py DEVICE CONFIG_JSON DECODE_PROMPT_TOKENS DECODE_OUTPUT_TOKENS PREFILL_TOKENS
"""

import json
import sys
import time
from typing import Any

import figures
import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu


def random_matrix(rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns, dtype=torch.bfloat16).normal_(std=columns**-0.5)


class Norm:
    def __init__(self, config: dict[str, Any]) -> None:
        self.weight, self.epsilon = torch.ones(config["hidden_size"], dtype=torch.bfloat16), config["rms_norm_eps"]

    def __call__(self, state: Tensor) -> Tensor:
        wide = state.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.epsilon)).to(state.dtype) * self.weight


class Layer:
    def __init__(self, config: dict[str, Any], context: int) -> None:
        hidden, inner, self.head_dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.qkv = random_matrix((self.heads + 2 * self.kv_heads) * self.head_dim, hidden)
        self.out = random_matrix(hidden, self.heads * self.head_dim)
        self.gate_up, self.down = random_matrix(2 * inner, hidden), random_matrix(hidden, inner)
        self.attention_norm, self.mlp_norm = Norm(config), Norm(config)
        self.keys, self.values = torch.zeros(2, 1, self.kv_heads, context, self.head_dim, dtype=torch.bfloat16)

    def __call__(self, state: Tensor, start: int, cos: Tensor, sin: Tensor) -> Tensor:
        state = state + self.attend(self.attention_norm(state), start, cos, sin)
        gate, up = linear(self.mlp_norm(state), self.gate_up).chunk(2, -1)
        return state + linear(silu(gate) * up, self.down)

    def attend(self, state: Tensor, start: int, cos: Tensor, sin: Tensor) -> Tensor:
        """Takes a whole prompt, or one later token."""
        tokens, end = len(state), start + len(state)
        qkv = linear(state, self.qkv).view(1, tokens, -1, self.head_dim).transpose(1, 2)
        first, second = qkv[:, : -self.kv_heads].chunk(2, -1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        self.keys[:, :, start:end] = rotated[:, self.heads :]
        self.values[:, :, start:end] = qkv[:, -self.kv_heads :]
        group = self.heads // self.kv_heads
        keys, values = (cache[:, :, :end].repeat_interleave(group, 1) for cache in (self.keys, self.values))
        mixed = scaled_dot_product_attention(rotated[:, : self.heads], keys, values, is_causal=start == 0)
        return linear(mixed.transpose(1, 2).reshape(tokens, -1), self.out)


class Llama:
    def __init__(self, config: dict[str, Any], context: int) -> None:
        vocab, hidden, head_dim = config["vocab_size"], config["hidden_size"], config["head_dim"]
        self.embedding, self.output = random_matrix(vocab, hidden), random_matrix(vocab, hidden)
        self.layers, self.norm = [Layer(config, context) for _ in range(config["num_hidden_layers"])], Norm(config)
        frequencies = config["rope_theta"] ** (torch.arange(0, head_dim, 2) / -head_dim)
        angles = torch.outer(torch.arange(context).float(), frequencies)
        self.cos, self.sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def next_token(self, tokens: Tensor, start: int) -> Tensor:
        state, positions = self.embedding[tokens], slice(start, start + len(tokens))
        for layer in self.layers:
            state = layer(state, start, self.cos[positions], self.sin[positions])
        return linear(self.norm(state[-1:]), self.output).argmax(-1)

    def seconds_to_answer(self, prompt_tokens: int, output_tokens: int) -> float:
        tokens, start = torch.randint(len(self.embedding), (prompt_tokens,)), 0
        began = time.perf_counter()
        for _ in range(output_tokens):
            tokens, start = self.next_token(tokens, start), start + len(tokens)
        tokens.item()  # waits for the device
        return time.perf_counter() - began


def main(device: str, config: str, decode_prompt: int, decode_output: int, prefill: int) -> None:
    with torch.inference_mode(), torch.device(device):
        model = Llama(json.loads(config), max(decode_prompt + decode_output, prefill))
        model.seconds_to_answer(decode_prompt, 4)
        figures.record("served", "", "decode", model.seconds_to_answer(decode_prompt, decode_output) / decode_output)
        model.seconds_to_answer(prefill, 1)
        figures.record("served", "", "prefill", model.seconds_to_answer(prefill, 1) / prefill)


if __name__ == "__main__":
    if len(sys.argv) != 6:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
