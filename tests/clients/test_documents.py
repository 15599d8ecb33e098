"""What the server says of itself is valid, and true."""

import json
import re
import unittest
from typing import Any

import jsonschema
import openapi_spec_validator
from prometheus_client.parser import text_string_to_metric_families
from served import CITY, COUNTING, MODEL, QUESTION, REPOSITORY, TOOLS, call, fetch

BODIES: dict[str, Any] = {
    "/v1/completions": {"prompt": [COUNTING], "max_tokens": 1, "logprobs": 1, "return_token_ids": True},
    "/v1/chat/completions": {"messages": QUESTION, "tools": TOOLS, "tool_choice": {"function": {"name": "forecast"}}},
    "/v1/responses": {"input": QUESTION, "max_output_tokens": 2, "reasoning": {"effort": "low"}},
    "/v1/messages": {"messages": QUESTION, "max_tokens": 2, "tools": [{"name": "forecast", "input_schema": CITY}]},
    "/v1/messages/count_tokens": {"messages": QUESTION},
    "/tokenize": {"messages": QUESTION, "return_token_strs": True},
    "/detokenize": {"tokens": [1, 2]},
    **dict.fromkeys(
        ["/", "/generate", "/generate_stream"],
        {"inputs": COUNTING, "parameters": {"max_new_tokens": 1, "details": True, "top_n_tokens": 1}},
    ),
}
# test_pooling.py checks these, on models that serve them.
POOLING_ROUTES = {"/v1/embeddings", "/v1/rerank", "/v2/rerank", "/rerank"}


def samples() -> dict[str, float]:
    families = text_string_to_metric_families(fetch("/metrics"))
    return {sample.name: sample.value for family in families for sample in family.samples}


class Documents(unittest.TestCase):
    def test_every_route_answers_as_the_openapi_document_says(self) -> None:
        document = call("/openapi.json")
        openapi_spec_validator.validate(document)

        def check(value: Any, content: Any) -> None:
            jsonschema.validate(value, {**content["schema"], "components": document["components"]})

        self.assertLess(set(BODIES), set(document["paths"]))
        for template, methods in document["paths"].items():
            if template in POOLING_ROUTES:
                continue
            path, body = template.format(name=MODEL), BODIES.get(template)
            operation = methods["post" if body else "get"]
            if body:
                check(body, operation["requestBody"]["content"]["application/json"])
            for media_type, content in operation["responses"]["200"]["content"].items():
                if media_type == "application/json":
                    check(call(path, body), content)
                elif media_type == "text/event-stream":
                    events = re.findall(r"^data: (\{.*)$", fetch(path, {**BODIES[path], "stream": True}), re.MULTILINE)
                    self.assertTrue(events)
                    for event in events:
                        check(json.loads(event), content)
                else:
                    self.assertTrue(fetch(path, body))

    def test_the_metrics_count_a_request(self) -> None:
        before = samples()
        call("/v1/completions", {"prompt": "a b c", "max_tokens": 5, "ignore_eos": True})
        after = samples()
        expected = {
            "prompt_tokens_total": 3,
            "generated_tokens_total": 5,
            "queue_time_seconds_count": 1,
            "time_to_first_token_seconds_count": 1,
            "time_between_tokens_seconds_count": 4,
        }
        self.assertEqual(
            {name: after[f"shardwright_{name}"] - before[f"shardwright_{name}"] for name in expected}, expected
        )

    def test_the_manual_and_the_example_name_the_metrics_that_there_are(self) -> None:
        call("/v1/models")
        served = {re.sub("_(bucket|sum|count)$", "", name) for name in samples() if name.startswith("shardwright_")}
        manual, example = (
            set(re.findall(r"shardwright_[a-z_]+", (REPOSITORY / file).read_text()))
            for file in ("docs/observability.md", "examples/inferencepool.yaml")
        )
        self.assertEqual({name for name in manual if "_gpu_" not in name}, served)
        self.assertTrue(len(example) == 3 and example < served)
