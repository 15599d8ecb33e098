"""Has their makers' code run the draft heads of head_configs.py: heads.py EAGLE [NAME...]

EAGLE is a checkout of github.com/SafeAILab/EAGLE. tools/tiny-models/manifests/heads.json gets what it takes to make the
checkpoints again, and heads/NAME.jsonl the drafts.
"""

import importlib
import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from head_configs import EAGLE3, MTP, TARGETS, WINNERS, Eagle3, Mtp
from head_weights import fill_eagle3, write_model
from safetensors.torch import load_file
from shrunk import HERE, WEIGHTS, auto_class, write_json
from shrunk_configs import FULL, Json, Shrunk
from transformers.modeling_layers import MtpModel

MANIFESTS = HERE / "../../tools/tiny-models/manifests/heads.json"
# Each output crosses the end of a block of 16 tokens.
PROMPT_LENGTHS = (2, 3, 5, 7, 23, 41)
NEW_TOKENS, DRAFT_TOKENS = 18, 3
# In deviations of a logit.
SURE_LEAD = 0.08

# Takes the tokens so far, and the model's hidden states of all but the last. Yields each draft token with its logits.
Head = Callable[[list[int], list[Any]], Iterator[tuple[int, Any]]]


@cache
def load(folder: Path, loader: Any) -> Any:
    return loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def chained(model: Any, layer: Callable[[Any, Any], Any]) -> Head:
    """As vLLM and SGLang draft several tokens with one layer: its output stands in for the model's hidden state."""

    def draft(tokens: list[int], states: list[Any]) -> Iterator[tuple[int, Any]]:
        following, hidden = tokens[1:], states[-1]
        for _ in range(DRAFT_TOKENS):
            output = layer(torch.tensor([following]), hidden)[:, -1:]
            logits = model.lm_head(output).flatten()
            yield logits.argmax().item(), logits
            following, hidden = [*following, logits.argmax().item()], torch.cat([hidden, output], 1)

    return draft


def mtp_of_transformers(model: Any, mtp: Mtp) -> Head:
    # transformers knows the layer by its number in the published checkpoints, and does not know that Qwen's attends.
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"^model\.layers\.2\."]
    config = model.config.get_text_config()
    config.num_mtp_layers = 1
    if mtp.fc.startswith("mtp."):
        config.mtp_layer_types = [FULL]
    if hasattr(config, "mlp_layer_types"):
        config.mtp_mlp_layer_types = ["sparse"]
    head = MtpModel.from_pretrained(model).float().eval()

    def layer(following: Any, hidden: Any) -> Any:
        positions = torch.arange(1, following.shape[1] + 1)[None]
        if "mrope_section" in config.rope_parameters:
            positions = positions[None]
        return head.forward_layer(0, hidden, positions, None, input_ids=following)

    return chained(model, layer)


def mtp_of_nemotron(model: Any, mtp: Mtp, folder: Path) -> Head:
    """MtpModel has one block, and this head has two. transformers loads them as those of a model of two layers."""
    tensors = {name: tensor.float() for name, tensor in load_file(folder / WEIGHTS).items()}
    enorm, hnorm, final_norm = (tensors[name] for name in mtp.norms)
    own = {name: tensor for name, tensor in tensors.items() if name not in [mtp.fc, *mtp.norms]}
    own = {name.replace("mtp.", "backbone."): own[name] for name in own if not name.startswith("backbone.layers.")}
    config = type(model.config)(**mtp.model.config | {"hybrid_override_pattern": "*E", "num_hidden_layers": 2})
    blocks, report = type(model).from_pretrained(
        None, config=config, state_dict=own | {"backbone.norm_f.weight": final_norm}, dtype=torch.float32,
        attn_implementation="eager", experts_implementation="eager", output_loading_info=True,
    )
    assert not any(report.values()), report

    def layer(following: Any, hidden: Any) -> Any:
        halves = [(model.get_input_embeddings()(following), enorm), (hidden, hnorm)]
        normed = [torch.rms_norm(half, weight.shape, weight, config.layer_norm_epsilon) for half, weight in halves]
        joined = torch.cat(normed, -1) @ tensors[mtp.fc].T
        return blocks.get_decoder()(inputs_embeds=joined, use_cache=False).last_hidden_state

    return chained(model, layer)


def eagle3_of_its_authors(model: Any, head: Eagle3) -> tuple[Head, Json]:
    """Their tree of drafts is a chain if each node has one child."""
    fields = head.config | head.config.get("transformer_layer_config", {})
    defaults = dict(pad_token_id=None, rope_scaling=None, pretraining_tp=1, draft_vocab_size=fields["vocab_size"])
    config = SimpleNamespace(**defaults | {name: value for name, value in fields.items() if value is not None})
    module = importlib.import_module("eagle.model.cnets").Model(
        config, total_tokens=DRAFT_TOKENS + 1, depth=DRAFT_TOKENS - 1, top_k=1
    )
    manifest = fill_eagle3(module, head)
    if not head.has_embedding:
        module.embed_tokens = model.get_input_embeddings()
    if fields.get("norm_before_residual"):
        # The authors lack this option of Speculators. It is the same as applying the norm before the layer.
        norm, module.midlayer.hidden_norm = module.midlayer.hidden_norm, torch.nn.Identity()
        module.midlayer.register_forward_pre_hook(
            lambda _, args, named: (args, named | {"hidden_states": norm(named["hidden_states"])}), with_kwargs=True
        )
    module.init_tree()
    logits: list[Any] = []
    module.lm_head.register_forward_hook(lambda _, inputs, output: logits.append(output.flatten()))

    def draft(tokens: list[int], states: list[Any]) -> Iterator[tuple[int, Any]]:
        module.reset_kv()
        logits.clear()
        hidden = torch.cat([states[layer] for layer in head.reads], -1)
        chain = module.topK_genrate(hidden, torch.tensor([tokens]), None, None)[0]
        return zip(chain[0, 1:].tolist(), logits, strict=True)

    return draft, manifest


def is_near_tie(logits: Any, deviation: float) -> bool:
    first, second = logits.topk(2).values
    return bool(first - second < SURE_LEAD * deviation)


@cache
def continuation(model: Any, prompt: tuple[int, ...]) -> tuple[list[int], list[Any], float] | None:
    """The greedy tokens, the hidden states, and the deviation of a logit. None if it meets a near tie."""
    deviation = model.lm_head.weight[WINNERS].norm(dim=1).mean().item()
    ids: list[int] = []
    for _ in range(NEW_TOKENS):
        output = model(input_ids=torch.tensor([[*prompt, *ids]]), use_cache=False, output_hidden_states=True)
        if is_near_tie(output.logits[0, -1], deviation):
            return None
        ids.append(output.logits[0, -1].argmax().item())
    return ids, output.hidden_states, deviation


def case(model: Any, head: Head, prompt: list[int]) -> Json | None:
    """Has a draft after each token of the output, up to its first wrong token. None if it meets a near tie."""
    if (found := continuation(model, tuple(prompt))) is None:
        return None
    ids, states, deviation = found
    drafts: list[list[int]] = []
    for known in range(1, NEW_TOKENS - 1):
        drafts.append([])
        so_far = [state[:, : len(prompt) + known - 1] for state in states]
        for (token, logits), right in zip(head(prompt + ids[:known], so_far), ids[known:-1]):
            if is_near_tie(logits, deviation):
                return None
            drafts[-1].append(token)
            if token != right:
                break
    # A head that is always right or always wrong shows little.
    is_telling = 4 <= sum(len(draft) > 1 for draft in drafts) <= 12
    return {"prompt_ids": prompt, "ids": ids, "drafts": drafts} if is_telling else None


def write_cases(name: str, model: Any, head: Head) -> None:
    lines = []
    for length in PROMPT_LENGTHS:
        chance, vocabulary = random.Random(length), range(model.lm_head.out_features)
        while (found := case(model, head, chance.choices(vocabulary, k=length))) is None:
            pass
        lines.append(json.dumps(found, separators=(",", ":")) + "\n")
    (HERE / f"heads/{name}.jsonl").write_text("".join(lines))


def main(root: Path) -> None:
    manifests = json.loads(MANIFESTS.read_text()) if sys.argv[2:] else {}

    def built(name: str, shrunk: Shrunk, mtp: Mtp | None = None) -> Any:
        if not (root / name).exists():
            manifests[name] = write_model(root / name, shrunk, mtp)
        return load(root / name, auto_class(shrunk))

    for name in sys.argv[2:] or [*MTP, *EAGLE3]:
        if mtp := MTP.get(name):
            model = built(name, mtp.model, mtp)
            head = mtp_of_transformers(model, mtp) if len(mtp.layers) == 1 else mtp_of_nemotron(model, mtp, root / name)
        else:
            model = built(EAGLE3[name].target, TARGETS[EAGLE3[name].target])
            head, manifests[name] = eagle3_of_its_authors(model, EAGLE3[name])
        write_cases(name, model, head)
        write_json(MANIFESTS, dict(sorted(manifests.items())))


if __name__ == "__main__":
    sys.path.append(sys.argv[1])
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
