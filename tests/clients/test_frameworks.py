"""LangChain, LiteLLM and OpenAI's Agents SDK, on the scripted agent."""

import asyncio
import json
import unittest
from typing import Any, Literal

import agents
import litellm
import openai
from agent import ANSWER, ARGUMENTS, ASKED, THOUGHT, TOO_LONG, USER, Report
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_core.tools import tool
from langchain_huggingface import HuggingFaceEndpoint
from langchain_openai import ChatOpenAI
from served import KEY, MODEL, TOOLS, URL

V1 = f"{URL}/v1"


def forecast(city: Literal["Oslo", "Paris"], days: int) -> str:
    """The weather."""
    return f"-5 in {city} for {days} days"


class LangChain(unittest.TestCase):
    def models(self) -> list[Any]:
        common: dict[str, Any] = {"model": MODEL, "api_key": KEY, "temperature": 0, "max_retries": 0}
        return [
            ChatOpenAI(base_url=V1, **common),
            ChatOpenAI(base_url=V1, use_responses_api=True, **common),
            ChatAnthropic(base_url=URL, **common),
        ]

    def test_a_tool_loop_through_each_api(self) -> None:
        for model in (model.bind_tools([forecast]) for model in self.models()):
            first, *rest = model.stream(ASKED)
            for message in (model.invoke(ASKED), sum(rest, first)):
                (call,) = message.tool_calls
                self.assertEqual(call["args"], ARGUMENTS)
                self.assertEqual(model.invoke([USER, message, tool(forecast).invoke(call)]).text, ANSWER)

    def test_structured_output_and_an_overflow(self) -> None:
        for model in self.models():
            self.assertIsInstance(model.with_structured_output(Report, method="json_schema").invoke(ASKED), Report)
            with self.assertRaises(ContextOverflowError):
                model.invoke(TOO_LONG)

    def test_tgi_with_the_typical_p_that_it_always_gets(self) -> None:
        # LangChain sends its token only to Hugging Face's own hosts.
        with_key = {"headers": {"Authorization": f"Bearer {KEY}"}}
        settings: dict[str, Any] = {"endpoint_url": URL, "server_kwargs": with_key, "temperature": 0.01}
        model = HuggingFaceEndpoint(**settings)
        self.assertEqual((model.typical_p, model.invoke(";")), (0.95, ANSWER))
        # TGI's stream has the end token too.
        self.assertEqual("".join(model.stream(";")), ANSWER + "</s>")


class LiteLLM(unittest.TestCase):
    PROVIDERS = (("hosted_vllm", V1), ("openai", V1), ("openai/responses", V1), ("anthropic", URL))

    def complete(self, provider: str, base: str, messages: Any, **more: Any) -> Any:
        return litellm.completion(f"{provider}/{MODEL}", messages, api_base=base, api_key=KEY, temperature=0, **more)

    def test_a_tool_loop_through_each_provider(self) -> None:
        for provider, base in self.PROVIDERS:
            with self.subTest(provider):
                chunks = list(self.complete(provider, base, [USER], tools=TOOLS, stream=True))
                whole = self.complete(provider, base, [USER], tools=TOOLS)
                for reply in (whole, litellm.stream_chunk_builder(chunks)):
                    message = reply.choices[0].message
                    (call,) = message.tool_calls
                    self.assertEqual(json.loads(call.function.arguments), ARGUMENTS)
                    turns = [USER, message, {"role": "tool", "tool_call_id": call.id, "content": "-5"}]
                    self.assertEqual(self.complete(provider, base, turns, tools=TOOLS).choices[0].message.content, ANSWER)
                if "responses" not in provider:
                    self.assertEqual(whole.choices[0].message.reasoning_content, THOUGHT)

    def test_an_overflow_is_known_as_one(self) -> None:
        for provider, base in self.PROVIDERS:
            with self.subTest(provider), self.assertRaises(litellm.ContextWindowExceededError):
                self.complete(provider, base, [{"role": "user", "content": TOO_LONG}])


class Agents(unittest.TestCase):
    async def outputs(self, kind: Any, **more: Any) -> list[Any]:
        async with openai.AsyncOpenAI(base_url=V1, api_key=KEY, max_retries=0) as client:
            settings, tools = agents.ModelSettings(temperature=0), [agents.function_tool(forecast)]
            agent = agents.Agent("a", model=kind(MODEL, client), tools=[*tools], model_settings=settings, **more)
            streamed = agents.Runner.run_streamed(agent, ASKED)
            self.assertIn("tool_output", [getattr(event, "name", "") async for event in streamed.stream_events()])
            return [streamed.final_output, (await agents.Runner.run(agent, ASKED)).final_output]

    def test_an_agent_calls_its_tool_and_answers_in_text_or_in_a_type(self) -> None:
        for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
            self.assertEqual(asyncio.run(self.outputs(kind, instructions="Be brief.")), [ANSWER] * 2)
            typed = self.outputs(kind, instructions="Answer in JSON.", output_type=Report)
            self.assertEqual(asyncio.run(typed), [Report(sky="snow")] * 2)
