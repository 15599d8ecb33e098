import json
import unittest
from typing import Any

import jsonschema
import openai
from served import CITY, COUNTING, KEY, MODEL, QUESTION, REFERENCE, TOOLS, URL, call

# Strict validation holds each reply to the client's own types. They have no room for a stream's null finish reason
# in a text completion, or the nulls of an echo, which OpenAI sends too.
client = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)
lenient = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0)


def complete(prompt: Any, **more: Any) -> Any:
    return lenient.completions.create(model=MODEL, prompt=prompt, **{"temperature": 0, **more})


def chat(messages: Any = QUESTION, **more: Any) -> Any:
    return client.chat.completions.create(model=MODEL, messages=messages, **{"temperature": 0, **more})


class Completions(unittest.TestCase):
    def test_lists_of_prompts_and_of_token_ids_give_n_choices_each(self) -> None:
        texts = [COUNTING, "a, b, c, d,"]
        for prompts in (texts, [call("/tokenize", {"prompt": text})["tokens"] for text in texts]):
            reply = client.completions.create(model=MODEL, prompt=prompts, n=2, max_tokens=2, temperature=0)
            choices = [(choice.index, choice.text) for choice in reply.choices]
            self.assertEqual(choices, [(0, " 7"), (1, " 7"), (2, " e,"), (3, " e,")])
            assert reply.usage
            self.assertEqual((reply.usage.prompt_tokens, reply.usage.completion_tokens), (17 + 8, 8))

    def test_streamed_samples_equal_unstreamed_ones(self) -> None:
        asked = {"n": 3, "seed": 7, "temperature": 1, "max_tokens": 8, "extra_body": {"top_k": 5, "min_p": 0.05}}
        whole, texts = complete("I like", **asked), ["", "", ""]
        *chunks, last = complete("I like", stream=True, stream_options={"include_usage": True}, **asked)
        for chunk in chunks:
            texts[chunk.choices[0].index] += chunk.choices[0].text
        self.assertEqual(texts, [choice.text for choice in whole.choices])
        self.assertEqual((len(set(texts)), last.choices, last.usage), (3, [], whole.usage))

    def test_echo_scores_a_prompt_as_an_evaluation_harness_needs(self) -> None:
        case = next(case for case in REFERENCE if "prompt" in case and case["sure_tokens"] > 8)
        start, sure = len(case["prompt_ids"]), case["sure_tokens"]
        for max_tokens in (0, 1):
            choice = complete(case["prompt_ids"] + case["ids"], echo=True, logprobs=2, max_tokens=max_tokens).choices[0]
            scores = choice.logprobs
            self.assertTrue(choice.text.startswith(case["prompt"] + case["sure_text"]))
            self.assertEqual(len(scores.tokens), start + len(case["ids"]) + max_tokens)
            self.assertEqual((scores.token_logprobs[0], scores.top_logprobs[0]), (None, None))
            for at, expected in enumerate(case["logprobs"][:sure], start):
                self.assertAlmostEqual(scores.token_logprobs[at], expected, delta=0.1)
                self.assertEqual(max(scores.top_logprobs[at], key=scores.top_logprobs[at].get), scores.tokens[at])

    def test_offsets_point_at_their_tokens(self) -> None:
        choice = complete(
            "Café <|im_end|> olé", echo=True, logprobs=0, max_tokens=3, logit_bias={"1": -100, "2": -100}
        ).choices[0]
        for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
            self.assertTrue(choice.text[offset:].startswith(token), (token, offset))


class Chat(unittest.TestCase):
    def test_content_parts_and_top_logprobs(self) -> None:
        parts = [{"role": "user", "content": [{"type": "text", "text": "Repeat this: 日本語"}]}]
        choice = chat(parts, logprobs=True, top_logprobs=3, max_completion_tokens=24, logit_bias={"2": -100}).choices[0]
        tokens = choice.logprobs.content
        self.assertEqual((len(tokens), choice.finish_reason), (24, "length"))
        self.assertEqual(
            b"".join(bytes(token.bytes) for token in tokens).decode(errors="replace"), choice.message.content
        )
        self.assertEqual({len(token.top_logprobs) for token in tokens}, {3})

    def test_a_repeated_prefix_is_reported_as_cached(self) -> None:
        system = {"role": "developer", "content": "Answer in a few words, and be polite. " * 8}
        usages = [chat([system, {"role": "user", "content": text}], max_tokens=1).usage for text in ("Hi", "Bye")]
        self.assertEqual([usage.prompt_tokens_details.cached_tokens for usage in usages], [0, 80])

    def test_structured_output(self) -> None:
        schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY, "strict": True}}
        choice = chat(response_format=schema).choices[0]
        jsonschema.validate(json.loads(choice.message.content), CITY)
        self.assertEqual(choice.finish_reason, "stop")
        asked = [{"role": "user", "content": 'Write a JSON object with only the key "age", set to 3.'}]
        content = chat(asked, response_format={"type": "json_object"}, max_tokens=200).choices[0].message.content
        self.assertIsInstance(json.loads(content), dict)

    def test_a_forced_call_is_streamed_and_can_be_answered(self) -> None:
        asked: Any = [{"role": "user", "content": "What is the weather in Oslo?"}]
        named: Any = {"type": "function", "function": {"name": "forecast"}}
        whole = chat(asked, tools=TOOLS, tool_choice="required", parallel_tool_calls=False).choices[0]
        with client.chat.completions.stream(
            model=MODEL, messages=asked, tools=TOOLS, tool_choice=named, temperature=0
        ) as stream:
            deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
            streamed: Any = stream.get_final_completion().choices[0]
        self.assertGreater(len(deltas), 3)
        for choice in (whole, streamed):
            (made,) = choice.message.tool_calls
            self.assertEqual((made.function.name, choice.finish_reason), ("forecast", "tool_calls"))
            self.assertEqual(json.loads(made.function.arguments)["city"], "Oslo")
            jsonschema.validate(json.loads(made.function.arguments), CITY)

        result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "It will snow."}
        turns = [*asked, whole.message.model_dump(), result]
        prompt = call("/detokenize", {"tokens": call("/tokenize", {"messages": turns, "tools": TOOLS})["tokens"]})
        self.assertRegex(prompt["prompt"], r'(?s)The weather.*<tool_call>\{"name": "forecast".*It will snow')
        self.assertEqual(chat(turns, tools=TOOLS, max_tokens=4).usage.completion_tokens, 4)

    def test_the_template_takes_variables_and_can_continue_a_message(self) -> None:
        begun = [*QUESTION, {"role": "assistant", "content": "Everybody knows that it is"}]
        more = {"continue_final_message": True, "chat_template_kwargs": {"enable_thinking": False}}
        self.assertEqual(chat(begun, max_tokens=1, extra_body=more).choices[0].message.content, " Paris")


class Others(unittest.TestCase):
    def test_models(self) -> None:
        self.assertEqual([model.id for model in client.models.list()], [client.models.retrieve(MODEL).id])

    def test_errors_become_the_client_s_own_exceptions(self) -> None:
        with self.assertRaises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        with self.assertRaises(openai.NotFoundError) as missing:
            client.completions.create(model="gpt-4", prompt="a")
        with self.assertRaises(openai.BadRequestError) as too_long:
            chat(max_tokens=5000)
        with self.assertRaises(openai.BadRequestError) as lacking:
            complete("a", suffix="b")
        self.assertEqual(
            (missing.exception.code, too_long.exception.code), ("model_not_found", "context_length_exceeded")
        )
        self.assertEqual(lacking.exception.param, "suffix")
        self.assertTrue(lacking.exception.request_id)
