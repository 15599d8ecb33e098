"""Writes runtime/text/fixtures: tiny tokenizer files of each kind, and what transformers makes of them."""

import base64
import io
import json
import random
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import sentencepiece
import tiktoken
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.mistral.tokenizer import MistralConverter
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

FIXTURES = Path(__file__).parents[2] / "runtime/text/fixtures"
ENGLISH = [
    "The cat sat on the mat, and then it didn't move.", "Where's the station? I'm late (again)!",
    "They're selling 12 fine hats in the other town.", "We've seen that there is nothing in the water.",
]
GERMAN = ["Die Katze saß auf der Matte, und dann schlief sie.", "Wo ist der Bahnhof? Ich muß über die Straße!"]
TEXTS = [
    "", "The cat didn't sit, (the) hats?!", "  ﬁne  Ｔown\tand\nwater ", "Straße 語語 café", "it's</s> the <unk>mat <s>",
]
PAIRS = [(ENGLISH[0], "hats"), ("cat", ENGLISH[1]), (ENGLISH[2], ENGLISH[0]), ("a", "the")]
# Each line is code points and what they become.
RULES = "9\t20\nA\t20\nFB01\t66 69\nFF34\t54\n"
RANKED_TEXTS = [*TEXTS, "THE HAT'S theRe語a 語語the 12345\r\n\n  é\xad x", "[BOS]<think>the<|im_end|> <s>[INST]cat<SPECIAL_5>"]
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_WORDS = (
    rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
Json = dict[str, Any]


def train_sentencepiece(name: str, lines: list[str], size: int, **options: Any) -> list[str]:
    model = io.BytesIO()
    Path("rules.tsv").write_text(RULES)
    options = options if "normalization_rule_name" in options else {"normalization_rule_tsv": "rules.tsv", **options}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines * 3), model_writer=model, vocab_size=size, character_coverage=1.0,
        hard_vocab_limit=False, num_threads=1, minloglevel=2, **options,
    )
    (FIXTURES / name).write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [processor.id_to_piece(index) for index in range(3, len(processor))]


def write_vocabulary(name: str, tokens: list[str]) -> None:
    ids = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    (FIXTURES / name).write_text(json.dumps(ids, ensure_ascii=False, separators=(",", ":")) + "\n")


def train_merges(name: str, lines: list[str], pre_tokenizer: Any, **options: Any) -> list[str]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(min_frequency=2, show_progress=False, **options))
    model = json.loads(tokenizer.to_str())["model"]
    (FIXTURES / name).write_text("#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"]))
    return list(model["vocab"])


def write_files() -> None:
    fairseq = ["<s>", "<pad>", "</s>", "<unk>"]
    source = train_sentencepiece("unigram.model", ENGLISH, 90)
    target = train_sentencepiece("target.model", GERMAN, 60)
    train_sentencepiece("t5.model", ENGLISH, 90, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    merged = train_sentencepiece("bpe.model", ENGLISH + GERMAN, 110, model_type="bpe")
    train_sentencepiece(
        "llama.model", ENGLISH, 340, model_type="bpe", byte_fallback=True, normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    # As in the published files, the vocabularies have an order of their own, and lack a few pieces.
    marian = ["</s>", "<unk>", "<pad>"]
    write_vocabulary("marian.json", [*marian, ">>fra<<", ">>deu<<", *sorted({*source, *target} - {"m"})])
    write_vocabulary("marian-target.json", marian + sorted(target))
    write_vocabulary("m2m.json", fairseq + sorted(set(merged) - {"m"}))

    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens = train_merges("bytes.txt", ENGLISH, byte_level, initial_alphabet=byte_level.alphabet())
    write_vocabulary("bytes.json", [*fairseq, *tokens, "<mask>"])
    lower = [line.lower() for line in ENGLISH]
    tokens = train_merges("subwords.txt", lower, pre_tokenizers.Whitespace(), end_of_word_suffix="</w>")
    subwords = [token.removesuffix("</w>") if token.endswith("</w>") else token + "@@" for token in tokens]
    write_vocabulary("subwords.json", ["__null__", "__start__", "__end__", "__unk__", *subwords, "__newln__"])
    words = sorted({token.removesuffix("</w>") for token in tokens} | {"T", "語"})
    special = [*fairseq, "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<mask>"]
    (FIXTURES / "words.txt").write_text("\n".join([*special, *words, *("##" + word for word in words)]) + "\n")


def expected(folder: Path, texts: list[str], pairs: list[tuple[str, str]], languages: list[str], outputs: int) -> Json:
    """What transformers gives for the tokenizer in `folder`. `languages` are a source and a target."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs: list[Json] = [{"text": text, "ids": tokenizer(text).input_ids} for text in texts]
    cut = tokenizer(texts[1], max_length=6, truncation=True)
    inputs.append({"text": texts[1], "max_tokens": 6, "ids": cut.input_ids})
    inputs.append({"text": texts[1], "bare": True, "ids": tokenizer(texts[1], add_special_tokens=False).input_ids})
    for (first, second), limit in zip(pairs * 2, [21] * len(pairs) + [12] * len(pairs), strict=True):
        pair = tokenizer(first, second, max_length=limit, truncation=True)
        segment = [*pair.get("token_type_ids", [0] * len(pair.input_ids)), 1].index(1)
        inputs.append({"text": first, "second": second, "max_tokens": limit, "ids": pair.input_ids, "segment": segment})
    if languages:
        tokenizer.src_lang, tokenizer.tgt_lang = languages
        inputs.append({"text": texts[1], "src_lang": languages[0], "ids": tokenizer(texts[1]).input_ids})

    draw = random.Random(0)
    size = len(getattr(tokenizer, "target_encoder", tokenizer))
    drawn = [draw.choices(range(size), k=10) for _ in range(outputs)]
    written = [tokenizer(text_target=text).input_ids for text in ("the cat , it 's the mat . we ' ve", GERMAN[0])]
    decoded = [{"ids": ids, "text": tokenizer.decode(ids, skip_special_tokens=True)} for ids in drawn + written]
    result: Json = {"inputs": inputs, "outputs": decoded if outputs else []}
    if languages:
        token = getattr(tokenizer, "get_lang_token", str)(languages[1])
        result["target"] = [languages[1], tokenizer.convert_tokens_to_ids(token)]
    return result


def lay_out(folder: Path, case: Json) -> None:
    folder.mkdir()
    for name, fixture in case["files"].items():
        shutil.copy(FIXTURES / fixture, folder / name)
    (folder / "config.json").write_text(json.dumps({"model_type": case["model_type"]}))
    (folder / "tokenizer_config.json").write_text(json.dumps(case["settings"]))


def cases() -> list[Json]:
    def case(name: str, model_type: str, files: dict[str, str], languages: str = "", **settings: Any) -> Json:
        return {"name": name, "model_type": model_type, "files": files, "languages": languages, "settings": settings}

    unigram, merged = {"sentencepiece.bpe.model": "unigram.model"}, {"sentencepiece.bpe.model": "bpe.model"}
    byte_level, words = {"vocab.json": "bytes.json", "merges.txt": "bytes.txt"}, {"vocab.txt": "words.txt"}
    marian = {"source.spm": "unigram.model", "target.spm": "target.model", "vocab.json": "marian.json"}
    codes = ["deu_Latn", "eng_Latn", "fra_Latn"]
    # Without these ids, transformers 5 puts <mask> before the languages. The published model has it after them.
    added = {str(111 + index): {"content": code, "special": True} for index, code in enumerate([*codes, "<mask>"])}
    nllb: Json = {"tokenizer_class": "NllbTokenizer", "additional_special_tokens": codes, "added_tokens_decoder": added}
    m2m_codes = [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES["wmt21"]]
    return [
        case("t5", "t5", {"spiece.model": "t5.model"}, clean_up_tokenization_spaces=True, extra_ids=4),
        case("bart", "bart", byte_level, clean_up_tokenization_spaces=True),
        case("mbart", "mbart", unigram, "ro_RO de_DE"),
        case("mbart-50", "mbart", unigram, "sl_SI fr_XX", tokenizer_class="MBart50Tokenizer", src_lang="de_DE"),
        case("nllb", "m2m_100", merged, "deu_Latn fra_Latn", tgt_lang="deu_Latn", **nllb),
        case("nllb-legacy", "m2m_100", merged, "deu_Latn fra_Latn", legacy_behaviour=True, **nllb),
        case(
            "m2m-100", "m2m_100", {**merged, "vocab.json": "m2m.json"}, "de ja", language_codes="wmt21",
            additional_special_tokens=m2m_codes,
        ),
        case("marian", "marian", marian, clean_up_tokenization_spaces=True),
        case("marian-separate", "marian", {**marian, "target_vocab.json": "marian-target.json"}, separate_vocabs=True),
        # transformers 4 ends the input with </s>, as the model was trained. Version 5 needs this setting to.
        case("blenderbot", "blenderbot", byte_level, add_eos_token=True),
        case("blenderbot-small", "blenderbot-small", {"vocab.json": "subwords.json", "merges.txt": "subwords.txt"}),
        case("bert", "bert", words, model_max_length=512),
        case("bert-cased", "bert", words, do_lower_case=False, truncation_side="left"),
        case("mpnet", "mpnet", words),
        case("roberta", "roberta", byte_level, add_prefix_space=True),
        case("xlm-roberta", "xlm-roberta", unigram),
        case(
            "e5-mistral", "llama", {"tokenizer.model": "llama.model"}, tokenizer_class="LlamaTokenizer",
            add_bos_token=True, add_eos_token=True,
        ),
    ]


def ranked_tokens() -> list[bytes]:
    """Merged across the borders of words too, so that a wrong border shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=120, show_progress=False)
    tokenizer.train_from_iterator([*ENGLISH, *RANKED_TEXTS[-2:-1] * 3], trainer)
    values = {character: value for value, character in bytes_to_unicode().items()}
    merged = ("".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"])
    return [bytes([value]) for value in range(256)] + [bytes(map(values.__getitem__, token)) for token in merged]


def ranked_case(name: str, files: dict[str, str], settings: Json, encode: Any, decode: Any) -> Json:
    inputs = [{"text": text, "ids": encode(text)} for text in RANKED_TEXTS]
    outputs = [{"ids": given["ids"], "text": decode(given["ids"])} for given in inputs]
    case = {"name": name, "model_type": name, "files": files, "settings": settings}
    return case | {"inputs": inputs, "outputs": outputs}


def kimi_case(tokens: list[bytes]) -> Json:
    """Kimi's own class is a thin layer over tiktoken."""
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (FIXTURES / "kimi.model").write_text("".join(lines))
    ids = {name: len(tokens) + at for name, at in [("[BOS]", 0), ("[EOS]", 1), ("<|im_end|>", 2), ("<think>", 6)]}
    ranks = {token: rank for rank, token in enumerate(tokens)}
    encoding = tiktoken.Encoding("kimi", pat_str=KIMI_WORDS, mergeable_ranks=ranks, special_tokens=ids)
    added = {own: {"content": name, "special": name != "<think>"} for name, own in ids.items()}
    return ranked_case(
        "kimi", {"tiktoken.model": "kimi.model"},
        {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added},
        lambda text: encoding.encode(text, allowed_special="all"),
        lambda given: encoding.decode([own for own in given if not added.get(own, {}).get("special")]),
    )


def tekken_case(tokens: list[bytes]) -> Json:
    words = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    special = ["<unk>", "<s>", "</s>", "[INST]"]
    tekken = {
        "config": {"pattern": words, "default_vocab_size": len(tokens) - 20, "default_num_special_tokens": 8},
        "vocab": [{"token_bytes": base64.b64encode(token).decode()} for token in tokens],
        "special_tokens": [{"rank": rank, "token_str": token} for rank, token in enumerate(special)],
    }
    (FIXTURES / "tekken.json").write_text(json.dumps(tekken, separators=(",", ":")) + "\n")
    tokenizer = MistralConverter(str(FIXTURES / "tekken.json")).converted()
    return ranked_case(
        "tekken", {"tekken.json": "tekken.json"}, {},
        lambda text: [special.index("<s>"), *tokenizer.encode(text, add_special_tokens=False).ids], tokenizer.decode,
    )


def main() -> None:
    FIXTURES.mkdir(exist_ok=True)
    done = []
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_files()
        for case in cases():
            lay_out(Path(case["name"]), case)
            is_encoder = case["model_type"] in ("bert", "mpnet", "roberta", "xlm-roberta")
            texts = TEXTS + [">>fra<< the cat", ">>xx<<cat"] * (case["model_type"] == "marian")
            outputs = 0 if is_encoder or case["model_type"] == "llama" else 4
            case |= expected(Path(case["name"]), texts, PAIRS * is_encoder, case.pop("languages").split(), outputs)
            done.append(case)
    done += [kimi_case(ranked_tokens()), tekken_case(ranked_tokens())]
    lines = (json.dumps(case, ensure_ascii=False, separators=(",", ":")) + "\n" for case in done)
    (FIXTURES / "cases.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
