"""Real weights call a tool, are given its result and answer, twice over, through each chat API."""

import json
import unittest
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anthropic
import openai
from served import KEY, MODEL, URL

OPENAI: Any = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)
ANTHROPIC: Any = anthropic.Anthropic(base_url=URL, api_key=KEY, max_retries=0, _strict_response_validation=True)

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_temperature", "description": "Gets the temperature in a city."}
DEGREES = {"Oslo": "17", "Paris": "26"}


@dataclass
class Turn:
    text: str
    calls: list[dict[str, Any]]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


def result(arguments: dict[str, Any]) -> str:
    return f"It is {DEGREES[arguments['city']]} degrees in {arguments['city']}."


def extra(salt: str) -> dict[str, Any]:
    """Each API gets its own part of the prefix cache."""
    return {"model": MODEL, "extra_body": {"temperature": 0, "cache_salt": salt}}


def chat(history: list[Any], force: bool) -> Turn:
    tools = [{"type": "function", "function": {**FUNCTION, "parameters": SCHEMA}}]
    choice = {"type": "function", "function": {"name": FUNCTION["name"]}} if force else "auto"
    reply = OPENAI.chat.completions.create(
        messages=history, tools=tools, tool_choice=choice, max_tokens=60, **extra("chat")
    )
    message, usage = reply.choices[0].message, reply.usage
    calls = {call.id: json.loads(call.function.arguments) for call in message.tool_calls or []}
    history += [message, *({"role": "tool", "tool_call_id": id, "content": result(calls[id])} for id in calls)]
    cached = usage.prompt_tokens_details.cached_tokens
    return Turn(message.content or "", [*calls.values()], usage.prompt_tokens, cached, usage.completion_tokens)


def responses(history: list[Any], force: bool) -> Turn:
    tools = [{"type": "function", **FUNCTION, "parameters": SCHEMA}]
    choice = {"type": "function", "name": FUNCTION["name"]} if force else "auto"
    reply = OPENAI.responses.create(
        input=history, tools=tools, tool_choice=choice, max_output_tokens=60, **extra("responses")
    )
    calls = {item.call_id: json.loads(item.arguments) for item in reply.output if item.type == "function_call"}
    history += reply.output
    history += [{"type": "function_call_output", "call_id": id, "output": result(calls[id])} for id in calls]
    usage = reply.usage
    cached = usage.input_tokens_details.cached_tokens
    return Turn(reply.output_text, [*calls.values()], usage.input_tokens, cached, usage.output_tokens)


def messages(history: list[Any], force: bool) -> Turn:
    tools, choice = [{**FUNCTION, "input_schema": SCHEMA}], {"type": "tool", "name": FUNCTION["name"]}
    reply = ANTHROPIC.messages.create(
        messages=history, tools=tools, tool_choice=choice if force else {"type": "auto"}, max_tokens=60, **extra("m")
    )
    calls = {block.id: block.input for block in reply.content if block.type == "tool_use"}
    history.append({"role": "assistant", "content": reply.content})
    results = [{"type": "tool_result", "tool_use_id": id, "content": result(calls[id])} for id in calls]
    history += [{"role": "user", "content": results}] if results else []
    text, usage = "".join(block.text for block in reply.content if block.type == "text"), reply.usage
    cached = usage.cache_read_input_tokens
    return Turn(text, [*calls.values()], usage.input_tokens + cached, cached, usage.output_tokens)


APIS: list[Callable[[list[Any], bool], Turn]] = [chat, responses, messages]


class Chosen(unittest.TestCase):
    """For a model that makes calls by itself."""

    def test_two_steps(self) -> None:
        for api in APIS:
            history: list[Any] = []
            turns: list[Turn] = []
            for city, degrees in DEGREES.items():
                history.append({"role": "user", "content": f"What is the temperature in {city}?"})
                turns += [api(history, False), api(history, False)]
                self.assertEqual((turns[-2].calls, turns[-1].calls), ([{"city": city}], []), turns)
                self.assertIn(degrees, turns[-1].text)
            for before, after in zip(turns, turns[1:], strict=False):
                self.assertEqual(after.cached_tokens, (before.prompt_tokens + before.output_tokens - 1) // 16 * 16)


class Forced(unittest.TestCase):
    """For a model that is too small to choose."""

    def test_the_three_apis_make_the_same_prompts(self) -> None:
        loops = []
        for api in APIS:
            history: list[Any] = [{"role": "user", "content": "What is the temperature in Oslo?"}]
            call, answer = api(history, True), api(history, False)
            self.assertEqual(call.calls, [{"city": "Oslo"}])
            self.assertGreaterEqual(answer.cached_tokens, call.prompt_tokens // 16 * 16)
            loops.append((call, answer))
        self.assertEqual(loops, loops[:1] * 3)
