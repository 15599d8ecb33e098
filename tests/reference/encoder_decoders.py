"""Writes transformers' output for encoder-decoder models: encoder_decoders.py MODEL...

A model is the folder of a random checkpoint, or a hub id that `trained_requests` knows.
"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from families import save_config
from texts import ARTICLE, NOTICE, SENTENCES, passage
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, PreTrainedTokenizerFast

Request = dict[str, Any]

# In the names of our API. What a request leaves out is the checkpoint's.
GREEDY: Request = {"num_beams": 1, "max_tokens": 12}
SETTINGS: list[Request] = [
    {},
    GREEDY,
    {"num_beams": 2, "max_tokens": 10},
    {},
    {**GREEDY, "min_tokens": 11},
    {**GREEDY, "min_tokens": 0, "no_repeat_ngram_size": 0},
    {**GREEDY, "no_repeat_ngram_size": 1},
    {"num_beams": 3, "n": 2, "max_tokens": 10, "min_tokens": 0, "length_penalty": 0.0},
    {"num_beams": 3, "max_tokens": 10, "min_tokens": 0, "length_penalty": 3.0},
    {"num_beams": 2, "max_tokens": 12, "min_tokens": 0, "length_penalty": 2.0, "early_stopping": True},
    {"num_beams": 2, "max_tokens": 12, "min_tokens": 0, "length_penalty": 2.0, "early_stopping": "never"},
    {"num_beams": 3, "max_tokens": 10, "min_tokens": 8, "no_repeat_ngram_size": 1},
    {"num_beams": 2, "max_tokens": 6, "forced_bos_token_id": 40, "forced_eos_token_id": 41},
    {**GREEDY, "min_tokens": 11, "forced_bos_token_id": 50, "forced_eos_token_id": 51},
]
# A case with one of these is worth more if it comes out differently with the other value.
CONTRASTS: dict[str, Any] = {
    "early_stopping": False,
    "length_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_tokens": 0,
    "renormalize_logits": False,
}
THEIR_NAMES = {"n": "num_return_sequences", "min_tokens": "min_new_tokens", "max_tokens": "max_new_tokens"}
NOT_FOR_GENERATE = ("prompt", "messages", "src_lang", "tgt_lang")
# The first inputs are short, for the simulator. The others cross blocks of the cache, and T5's last bucket.
MOST_WORDS = (3, 4, 8, 28)
# A case has no near tie if this much noise in every log-probability changes nothing in any trial.
NOISE, TRIALS = 0.03, 32
DRAWS_FOR_A_CONTRAST = 40


class Model:
    def __init__(self, name: str) -> None:
        self.model, report = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
        if any(report.values()):
            sys.exit(f"{name} is not what transformers expects: {report}")
        self.is_random = Path(name).is_dir()
        # The families' own tokenizer classes want their published vocabularies.
        settings = json.loads(Path(name, "tokenizer_config.json").read_text()) if self.is_random else {}
        self.languages: list[str] = settings.get("additional_special_tokens", [])
        self.is_mbart_25 = settings.get("tokenizer_class") == "MBartTokenizer"
        self.tokenizer = (PreTrainedTokenizerFast if self.is_random else AutoTokenizer).from_pretrained(name)

    def inputs(self, request: Request) -> tuple[list[int], Request]:
        """The encoder's input, and the arguments of `generate`."""
        arguments = {THEIR_NAMES.get(key, key): value for key, value in request.items() if key not in NOT_FOR_GENERATE}
        if "min_tokens" in request:
            arguments["min_length"] = 0
        if "messages" in request:
            return self.tokenizer.apply_chat_template(request["messages"])["input_ids"], arguments
        tokens = self.tokenizer.encode(request["prompt"])
        if "src_lang" in request:
            tokens[-1 if self.is_mbart_25 else 0] = self.tokenizer.convert_tokens_to_ids(
                self.token(request["src_lang"])
            )
        if "tgt_lang" in request:
            place = "decoder_start_token_id" if self.is_mbart_25 else "forced_bos_token_id"
            arguments[place] = self.tokenizer.convert_tokens_to_ids(self.token(request["tgt_lang"]))
        return tokens, arguments

    def token(self, language: str) -> str:
        return next(token for token in self.languages if token.strip("_") == language)

    def search(self, request: Request, copies: int = 1, noise: float = 0) -> list[list[int]]:
        """The sequences of every copy, each from the decoder's start token to its end token."""
        tokens, arguments = self.inputs(request)
        batch = torch.tensor([tokens] * copies)
        noisy = [lambda _, scores: scores + noise * (2 * torch.rand_like(scores) - 1)] if noise else []
        rows = self.model.generate(batch, attention_mask=torch.ones_like(batch), logits_processor=noisy, **arguments)
        end = self.model.generation_config.eos_token_id
        return [row[: row.index(end, 1) + 1] if end in row[1:] else row for row in rows.tolist()]

    def case(self, request: Request, sequences: list[list[int]]) -> dict[str, Any]:
        tokens, best = self.inputs(request)[0], torch.tensor(sequences[:1])
        logprobs = self.model(torch.tensor([tokens]), decoder_input_ids=best[:, :-1]).logits[0].log_softmax(-1)
        case = {
            "request": request,
            "input_tokens": len(tokens),
            "beams": request.get("num_beams") or self.model.generation_config.num_beams or 1,
            "ids": [sequence[1:] for sequence in sequences],
            "logprobs": [round(row[token].item(), 3) for row, token in zip(logprobs, best[0, 1:], strict=True)],
        }
        return case if self.is_random else case | {"text": self.tokenizer.decode(best[0], skip_special_tokens=True)}


def sure_case(model: Model, chance: random.Random, settings: Request, most_words: int, turns: int = 0, start: str = "") -> Any:
    """Draws inputs until one meets no near tie. With turns, it is a chat."""
    contrast = next((name for name, value in CONTRASTS.items() if settings.get(name, value) != value), None)
    for draw in range(10_000):
        request = {"prompt": start + passage(chance, most_words), **settings}
        if turns:
            roles = ("user", "assistant")
            messages = [{"role": roles[turn % 2], "content": passage(chance, most_words)} for turn in range(turns)]
            request = {"messages": messages, **settings}
        if model.languages:
            source, target = (token.strip("_") for token in chance.sample(model.languages, 2))
            request |= (
                {"src_lang": source} if "forced_bos_token_id" in settings else {"src_lang": source, "tgt_lang": target}
            )
        sequences = model.search(request)
        if len(sequences[0]) < 4:
            continue
        if (
            contrast
            and draw < DRAWS_FOR_A_CONTRAST
            and model.search(request | {contrast: CONTRASTS[contrast]}) == sequences
        ):
            continue
        if model.search(request, TRIALS, NOISE) == sequences * TRIALS:
            return model.case(request, sequences)
    sys.exit(f"every input meets a near tie with {settings}")


def random_cases(model: Model) -> Iterator[Any]:
    chance = random.Random(1)
    torch.manual_seed(1)
    # Where the checkpoint has no limit, this is transformers', and ours is the context.
    least = {} if model.model.generation_config.max_length else {"max_tokens": 20}
    for index, settings in enumerate(each or least for each in SETTINGS):
        # mBART-25 has no start token but a target language, which cannot be given with a forced first token.
        if not (model.is_mbart_25 and "forced_bos_token_id" in settings):
            yield sure_case(model, chance, settings, MOST_WORDS[min(index, len(MOST_WORDS) - 1)])
    if model.model.generation_config.renormalize_logits:
        yield sure_case(model, chance, {"renormalize_logits": True}, MOST_WORDS[-1])
    if model.model.config.model_type == "m2m_100":
        # A padding token takes up no position.
        yield sure_case(model, chance, GREEDY, 8, start="a<pad>the<pad>")
    if model.tokenizer.chat_template:
        yield from (sure_case(model, chance, {}, 5, turns) for turns in (1, 3, 5, 1, 3, 1))


def trained_requests(name: str) -> list[Request]:
    """The shortest come first, for the simulator."""
    if name == "facebook/bart-large-cnn":
        return [
            {"prompt": SENTENCES[1], "num_beams": 1, "min_tokens": 0, "max_tokens": 4},
            {"prompt": NOTICE, "num_beams": 2, "min_tokens": 5, "max_tokens": 24, "length_penalty": 1.0},
            {"prompt": ARTICLE, "num_beams": 1, "min_tokens": 10, "max_tokens": 40},
            {"prompt": ARTICLE},
        ]
    german, french = ([f"translate English to {to}: {text}" for text in SENTENCES] for to in ("German", "French"))
    beams, summary = {"num_beams": 4, "max_tokens": 64}, f"summarize: {ARTICLE}"
    return [
        {"prompt": german[0], "max_tokens": 4},
        {"prompt": french[1], "num_beams": 2, "max_tokens": 6},
        *({"prompt": prompt, "max_tokens": 64} for prompt in french[2::2]),
        *({"prompt": prompt, **beams} for prompt in german),
        {"prompt": french[5], **beams, "n": 3, "length_penalty": 0.0},
        {"prompt": french[3], **beams, "early_stopping": "never", "max_tokens": 24},
        {"prompt": german[3], **beams, "forced_bos_token_id": 37, "forced_eos_token_id": 1, "max_tokens": 6},
        {
            "prompt": summary,
            **beams,
            "length_penalty": 2.0,
            "early_stopping": True,
            "no_repeat_ngram_size": 3,
            "min_tokens": 30,
        },
    ]


def main() -> None:
    for name in sys.argv[1:]:
        model = Model(name)
        with torch.no_grad():
            if model.is_random:
                cases = list(random_cases(model))
            else:
                cases = [model.case(request, model.search(request)) for request in trained_requests(name)]
        target = Path(__file__).with_name("encoder-decoders") / f"{Path(name).name}.jsonl"
        target.write_text("".join(json.dumps(case, separators=(",", ":")) + "\n" for case in cases))
        if model.is_random:
            save_config(Path(name), target)


if __name__ == "__main__":
    main()
