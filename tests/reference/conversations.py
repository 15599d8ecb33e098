"""The conversations that chat_templates.py renders, in the form that the API gives them to a template.

Words that end in a capital Z are looked for in the prompts, to see what a template leaves out.
"""

from typing import Any

Json = dict[str, Any]


def say(role: str, content: str, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


def tool(name: str, description: str, properties: Json, **schema: Any) -> Json:
    parameters = {"type": "object", "properties": properties, **schema}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(call_id: str, name: str, arguments: Json | str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls: Json, content: str = "", **fields: Any) -> Json:
    return say("assistant", content, tool_calls=list(calls), **fields)


def result(call_id: str, content: str) -> Json:
    return say("tool", content, tool_call_id=call_id)


def chat(*messages: Json, tools: list[Json] | None = None, prompt: bool = True, **variables: Any) -> Json:
    flags = {"add_generation_prompt": prompt, "continue_final_message": False}
    return {"messages": list(messages), "tools": tools or [], **flags, "variables": variables}


def unfinished(ending: str) -> Json:
    return chat(ASK, say("assistant", ending), prompt=False) | {"continue_final_message": True}


def described(kind: Any, **schema: Any) -> Json:
    return {"type": kind, "description": "Some text", **schema}


AWKWARD = " It's \"é\" <b>&amp; 日本 😀 \\ \t\u00a0\u200b\x1f\nnext lineZ\x1c "
SYSTEM, ASK, AGAIN = say("system", "Be brief."), say("user", "Which questionZ?"), say("user", "And againZ?")
ANSWER = say("assistant", "An answerZ.")
WEATHER = tool("weatherZ", "Gets the forecastZ", {"city": described("string")}, required=["city"])
NUMBERS = tool("numbersZ", "Has numbers", {
    "step": described("number", minimum=1e-7, maximum=1e21, default=1.0, multipleOf=0.25),
    "level": described("number", enum=[1.0, 2.5, 1e16, 1e-5, -0.0]),
    "count": described("integer", default=3, maximum=2**63),
    "exact": described("boolean", default=False),
    "note": described("string", default=None),
}, required=[], additionalProperties=False)
NESTED = tool("nestedZ", AWKWARD, {
    "unit": described("string", enum=["°C", "it's", 'a "b"'], default="°C"),
    "tags": described("array", items={"type": "string"}, default=["a", "b"]),
    "any": described("array"),
    "rows": described("array", items={"type": "object", "properties": {"x": described("number")}, "required": ["x"]}),
    "place": described(
        "object", properties={"Zip": described("integer"), "items": described("string")}, additionalProperties=False
    ),
    "free": described("object", additionalProperties={"type": "number"}),
}, required=["unit", "place"])
UNIONS = tool("unionsZ", "Has unions", {
    "a": {"description": "Some text", "anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "b": {"description": "Some text", "oneOf": [described("integer"), described("string", default="x")]},
    "c": {"description": "Some text", "$ref": "#/$defs/c"},
    "d": described("string", nullable=True, title="D"),
}, **{"$defs": {"c": {"const": 1.0}}})
VALUES = {
    "text": AWKWARD, "floats": [1.0, 1e-7, 1e21, 0.1, 1e15], "one": 1.0, "tiny": 1e-7, "huge": 1e21, "yes": True,
    "nothing": None, "items": {"b": [{"a": None}, False, AWKWARD], "A": {}}, "count": -3, "empty": [],
}
OSLO, ROME = call("abcdefgh1", "weatherZ", {"city": "OsloZ"}), call("abcdefgh2", "weatherZ", {"city": "RomeZ"})
COLD, WARM = result("abcdefgh1", "coldZ"), result("abcdefgh2", '{"sky": "warmZ"}')
LONG_ID = "call_0123456789abcdef"
THOUGHTFUL = say("assistant", "An answerZ.", reasoning="Some thoughtZ.")
DOCUMENTS = [{"title": "One", "text": "It's 1.0", "doc_id": 1}, {"title": "Two", "text": AWKWARD, "doc_id": 2}]

CONVERSATIONS: dict[str, Json] = {
    "plain": chat(ASK),
    "system": chat(SYSTEM, ASK),
    "developer": chat(say("developer", "Be brief."), ASK),
    "turns": chat(SYSTEM, ASK, ANSWER, AGAIN),
    "late system": chat(ASK, ANSWER, SYSTEM, AGAIN),
    "two users": chat(ASK, AGAIN),
    "awkward text": chat(say("user", AWKWARD), say("assistant", AWKWARD), say("user", AWKWARD)),
    "empty text": chat(say("system", ""), say("user", ""), say("assistant", ""), ASK),
    "no generation prompt": chat(ASK, ANSWER, prompt=False),
    "documents": chat(ASK, documents=DOCUMENTS),
    "thinking on": chat(SYSTEM, ASK, enable_thinking=True, thinking=True),
    "thinking off": chat(ASK, ANSWER, AGAIN, enable_thinking=False, thinking=False),
    "effort": chat(ASK, reasoning_effort="high", thinking_budget=512),
    "own special token": chat(ASK, bos_token="[start]"),
    "earlier reasoning": chat(ASK, THOUGHTFUL, AGAIN),
    "last reasoning": chat(ASK, THOUGHTFUL, prompt=False),
    "reasoning in content": chat(ASK, say("assistant", "<think>\nHm é\n</think>\n\nAn answerZ."), AGAIN),
    "tool": chat(ASK, tools=[WEATHER]),
    "tools and system": chat(SYSTEM, ASK, ANSWER, AGAIN, tools=[WEATHER, tool("emptyZ", "Takes nothing", {})]),
    "tool with numbers": chat(ASK, tools=[NUMBERS]),
    "nested tool": chat(ASK, tools=[NESTED]),
    "tool with unions": chat(ASK, tools=[UNIONS]),
    "bare tool": chat(ASK, tools=[{"type": "function", "function": {"name": "bareZ"}}]),
    "bare parameter": chat(ASK, tools=[tool("bareZ", "Some text", {"a": {"type": "string"}})]),
    "nullable parameter": chat(ASK, tools=[tool("oneZ", "Some text", {"a": described(["string", "null"])})]),
    "enum default": chat(ASK, tools=[tool("oneZ", "Some text", {"a": described("integer", enum=[1, 3], default=3)})]),
    "open object": chat(ASK, tools=[tool("oneZ", "Some text", {"a": described("object", default={"b": 1.0})})]),
    "call": chat(ASK, calling(OSLO), COLD, tools=[WEATHER]),
    "call without tools": chat(ASK, calling(OSLO), COLD),
    "call with text": chat(SYSTEM, ASK, calling(OSLO, content="One moment."), COLD, tools=[WEATHER]),
    "call with values": chat(ASK, calling(call("abcdefgh1", "weatherZ", VALUES)), COLD, tools=[WEATHER]),
    "call without arguments": chat(ASK, calling(call("abcdefgh1", "weatherZ", {})), COLD, tools=[WEATHER]),
    "arguments as text": chat(ASK, calling(call("abcdefgh1", "weatherZ", '{"city": "Oslo"}')), COLD),
    "long id": chat(ASK, calling(OSLO | {"id": LONG_ID}), result(LONG_ID, "coldZ"), tools=[WEATHER]),
    "call with reasoning": chat(ASK, calling(OSLO, reasoning="Some thoughtZ."), COLD, tools=[WEATHER]),
    "call with both": chat(ASK, calling(OSLO, content="One moment.", reasoning="Some thoughtZ."), COLD, tools=[WEATHER]),
    "two results": chat(ASK, calling(OSLO, ROME), COLD, WARM, tools=[WEATHER]),
    "two rounds": chat(ASK, calling(OSLO), COLD, calling(ROME), WARM, ANSWER, AGAIN, tools=[WEATHER]),
    "user after result": chat(ASK, calling(OSLO), COLD, AGAIN, tools=[WEATHER]),
    **{f"continue {ending!r}": unfinished(ending) for ending in ["a", "<", "e", "", "Well, ", " é\n"]},
}
