"""Compares our prompts with those of transformers' apply_chat_template.

chat_templates.py FOLDER...   compares for every .jinja file under the folders, and fails if a prompt differs
chat_templates.py --write     writes templates/renderings.json, which `cargo test` checks
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from conversations import ASK, CONVERSATIONS, VALUES, Json, chat
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer

HERE = Path(__file__).parent
SPECIAL_TOKENS = {
    "bos_token": "<s>", "eos_token": "</s>", "sep_token": "<sep>", "image_token": "<image>", "add_bos_token": True,
    "pad_token": {"__type": "AddedToken", "content": "<pad>"}, "extra_special_tokens": {"boi_token": "<boi>"},
}
EMPTY_TURN = "<｜Assistant｜><｜end▁of▁sentence｜>"
FAULTS = ("DIFFERENT", "ONLY WE REFUSE")


def load(folder: Path, template: str) -> Any:
    """Makes the folder a model's, with only what a template needs."""
    Tokenizer(models.BPE()).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **SPECIAL_TOKENS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return AutoTokenizer.from_pretrained(folder)


def theirs(tokenizer: Any, conversation: Json) -> Json:
    options = {name: conversation[name] for name in ("add_generation_prompt", "continue_final_message")}
    options |= {"tools": conversation["tools"] or None, "tokenize": False, **conversation["variables"]}
    try:
        return {"prompt": tokenizer.apply_chat_template(conversation["messages"], **options)}
    except Exception as error:  # noqa: BLE001 (a template can raise any of Python's errors)
        return {"error": f"{type(error).__name__}: {error}"}


def ours(program: Path, folder: Path) -> list[Json]:
    lines = "".join(json.dumps(conversation) + "\n" for conversation in CONVERSATIONS.values())
    output = subprocess.run([program, folder], input=lines.encode(), stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def missing(conversation: Json, prompt: str) -> set[str]:
    return {word for word in re.findall(r"[A-Za-z]+Z\b", json.dumps(conversation)) if word not in prompt}


def without_ids(prompt: str) -> str:
    return re.sub(r"(## Return of |<\|tool_call_begin\|>)[\w.:-]*", r"\1", prompt)


def verdict(conversation: Json, our: Json, their: Json) -> str:
    if "error" in our:
        return "both refuse" if "error" in their else "ONLY WE REFUSE"
    if "error" in their:
        return "only transformers refuses"
    if our == their:
        return "equal"
    if "## Return of functions." in our["prompt"] and without_ids(our["prompt"]) == without_ids(their["prompt"]):
        return "equal but for Kimi's ids"
    if our["prompt"] == their["prompt"].replace(EMPTY_TURN, ""):
        return "equal but for DeepSeek's empty turn"
    if missing(conversation, our["prompt"]) < missing(conversation, their["prompt"]):
        return "we show what transformers leaves out"
    return "DIFFERENT"


def compare(program: Path, paths: list[Path], details: Path | None) -> bool:
    rows: list[Json] = []
    for path in paths:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = load(Path(folder), path.read_text())
            for (name, conversation), our in zip(CONVERSATIONS.items(), ours(program, Path(folder)), strict=True):
                their = theirs(tokenizer, conversation)
                row: Json = {"template": path.stem, "conversation": name, "verdict": verdict(conversation, our, their)}
                if name == "developer" and our != their and our == theirs(tokenizer, CONVERSATIONS["system"]):
                    row["verdict"] = "equal with developer as system"
                lost = sorted(missing(conversation, our["prompt"])) if "prompt" in our else []
                rows.append(row | {"ours": our, "theirs": their, "missing": lost})
    for row in rows:
        if row["verdict"] in FAULTS:
            print(f"{row['verdict']}: {row['template']}, {row['conversation']}")
    print(f"{len(paths)} templates, {len(rows)} renderings:", dict(Counter(row["verdict"] for row in rows)))
    if details:
        details.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return not any(row["verdict"] in FAULTS for row in rows)


def write_fixture() -> None:
    """A prompt is null where transformers refuses. Each line of snippets.txt is a template of its own."""
    own = HERE / "templates"
    conversations = {name: one for name, one in CONVERSATIONS.items() if name != "developer"}
    with_values = chat(ASK, v=VALUES)
    with tempfile.TemporaryDirectory() as folder:

        def render(template: str, cases: dict[str, Json]) -> Json:
            tokenizer = load(Path(folder), template)
            return {name: theirs(tokenizer, conversation).get("prompt") for name, conversation in cases.items()}

        templates = {path.name: render(path.read_text(), conversations) for path in sorted(own.glob("*.jinja"))}
        lines = (own / "snippets.txt").read_text().splitlines()
        snippets = {line: render(line, {"values": with_values})["values"] for line in lines}
    parts: dict[str, Json] = {
        "tokenizer_config": SPECIAL_TOKENS, "conversations": conversations | {"values": with_values},
        "snippets": snippets, **templates,
    }
    # One entry a line, so that a change is easy to review.
    blocks = [
        f'"{part}": {{\n' + ",\n".join(json.dumps({key: value})[1:-1] for key, value in entries.items()) + "\n}"
        for part, entries in parts.items()
    ]
    (own / "renderings.json").write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def build() -> Path:
    command = ["cargo", "build", "--workspace", "--example", "render_chats", "--message-format", "json"]
    output = subprocess.run(command, cwd=HERE, stdout=subprocess.PIPE, check=True).stdout
    return Path([path for line in output.splitlines() if (path := json.loads(line).get("executable"))][-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--program", type=Path, help="the render_chats example, if it is already built")
    parser.add_argument("--details", type=Path, help="a file for both prompts of every comparison, as JSON lines")
    arguments = parser.parse_args()
    paths = sorted(path for folder in arguments.folders for path in folder.rglob("*.jinja"))
    if arguments.write:
        write_fixture()
    elif not paths:
        parser.error("no templates were found")
    elif not compare(arguments.program or build(), paths, arguments.details):
        sys.exit(1)


if __name__ == "__main__":
    main()
