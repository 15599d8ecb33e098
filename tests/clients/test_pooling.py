"""OpenAI's client on a tiny embedder, and the replies of a tiny embedder and reranker against the OpenAPI document."""

import math
import unittest
from typing import Any

import jsonschema
import openai
from served import KEY, MODEL, QUESTION, URL, call

client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0)
TEXTS = ["the cat is on the mat", "a dog"]


def check_documented(path: str, body: Any) -> None:
    document = call("/openapi.json")
    operation = document["paths"][path]["post"]
    for value, described in [(body, operation["requestBody"]), (call(path, body), operation["responses"]["200"])]:
        schema = described["content"]["application/json"]["schema"]
        jsonschema.validate(value, {**schema, "components": document["components"]})


class Embeddings(unittest.TestCase):
    def test_base64_which_the_client_asks_for_by_default_gives_the_floats(self) -> None:
        decoded = client.embeddings.create(model=MODEL, input=TEXTS)
        floats = client.embeddings.create(model=MODEL, input=TEXTS, encoding_format="float")
        self.assertEqual([item.index for item in decoded.data], [0, 1])
        for one, other in zip(decoded.data, floats.data, strict=True):
            self.assertLess(math.dist(one.embedding, other.embedding), 1e-6)
        self.assertEqual(decoded.usage.total_tokens, sum(call("/tokenize", {"prompt": text})["count"] for text in TEXTS))

    def test_dimensions_and_token_ids(self) -> None:
        tokens = call("/tokenize", {"prompt": TEXTS[0]})["tokens"]
        of_text = client.embeddings.create(model=MODEL, input=TEXTS[0], dimensions=8, user="me").data[0].embedding
        self.assertEqual(client.embeddings.create(model=MODEL, input=tokens, dimensions=8).data[0].embedding, of_text)
        self.assertEqual(len(of_text), 8)
        self.assertAlmostEqual(math.hypot(*of_text), 1, places=5)

    def test_a_chat_is_sent_to_the_right_route(self) -> None:
        with self.assertRaisesRegex(openai.BadRequestError, "use /v1/embeddings"):
            client.chat.completions.create(model=MODEL, messages=QUESTION)

    def test_the_reply_is_as_documented(self) -> None:
        for encoding in ("float", "base64"):
            check_documented("/v1/embeddings", {"input": TEXTS, "encoding_format": encoding})


class Reranking(unittest.TestCase):
    def test_the_reply_is_as_documented(self) -> None:
        for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
            check_documented(path, {"query": "a cat", "documents": [TEXTS[0], {"text": TEXTS[1]}], "top_n": 1})
