"""The `anthropic` package, on the scripted agent."""

import unittest
from typing import Any

import anthropic
from agent import ANSWER, ANTHROPIC_TOOLS, ARGUMENTS, THOUGHT, TOO_LONG, USER, Report
from served import KEY, MODEL, URL

client: Any = anthropic.Anthropic(base_url=URL, api_key=KEY, max_retries=0, _strict_response_validation=True)
GREEDY: dict[str, Any] = {"model": MODEL, "max_tokens": 200, "extra_body": {"temperature": 0}}


class Messages(unittest.TestCase):
    def test_a_tool_loop_whole_and_streamed(self) -> None:
        asked = {"tools": ANTHROPIC_TOOLS, "thinking": {"type": "enabled", "budget_tokens": 100}, **GREEDY}
        with client.messages.stream(messages=[USER], **asked) as stream:
            streamed = stream.get_final_message()
        for first in (client.messages.create(messages=[USER], **asked), streamed):
            thought, call = first.content
            self.assertEqual((thought.thinking, call.input, first.stop_reason), (THOUGHT, ARGUMENTS, "tool_use"))
            self.assertTrue(thought.signature)
            self.assertEqual(first.usage.output_tokens, 10)
            result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "-5"}]}
            messages = [USER, {"role": "assistant", "content": first.content}, result]
            second = client.beta.messages.create(messages=messages, **asked)
            self.assertEqual((second.content[0].text, second.stop_reason), (ANSWER, "end_turn"))

    def test_the_count_is_that_of_the_prompt(self) -> None:
        prompt = {"messages": [USER], "system": "Be brief.", "tools": ANTHROPIC_TOOLS}
        usage = client.messages.create(**prompt, **GREEDY).usage
        counted = client.messages.count_tokens(model=MODEL, **prompt).input_tokens
        self.assertEqual(counted, usage.input_tokens + usage.cache_read_input_tokens)

    def test_structured_output_is_parsed(self) -> None:
        message = client.messages.parse(messages=[USER], output_format=Report, **GREEDY)
        self.assertIsInstance(message.parsed_output, Report)

    def test_errors_become_the_client_s_own_exceptions(self) -> None:
        with self.assertRaises(anthropic.AuthenticationError):
            client.with_options(api_key="wrong").messages.create(messages=[USER], **GREEDY)
        with self.assertRaisesRegex(anthropic.BadRequestError, "prompt is too long"):
            client.messages.create(messages=[USER], system=TOO_LONG, **GREEDY)
