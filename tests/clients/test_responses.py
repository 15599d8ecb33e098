"""The `openai` package's Responses API, on the scripted agent."""

import json
import unittest
from typing import Any

import openai
from agent import ANSWER, ARGUMENTS, ASKED, RESPONSES_TOOLS, THOUGHT, USER, Report
from served import KEY, MODEL, URL

# Strict validation holds each reply and each event to the client's own types.
client: Any = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)
GREEDY: dict[str, Any] = {"model": MODEL, "temperature": 0}


class Responses(unittest.TestCase):
    def test_a_tool_loop_with_the_output_sent_back_as_it_came(self) -> None:
        first = client.responses.create(input=ASKED, tools=RESPONSES_TOOLS, instructions="Be brief.", **GREEDY)
        thought, call = first.output
        self.assertEqual((thought.content[0].text, json.loads(call.arguments)), (THOUGHT, ARGUMENTS))
        self.assertEqual((first.status, first.usage.output_tokens_details.reasoning_tokens), ("completed", 4))
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "-5"}
        second = client.responses.create(input=[USER, *first.output, result], tools=RESPONSES_TOOLS, **GREEDY)
        self.assertEqual(second.output_text, ANSWER)

    def test_the_stream_helper_follows_the_events(self) -> None:
        with client.responses.stream(input=ASKED, tools=RESPONSES_TOOLS, **GREEDY) as stream:
            events = [event for event in stream if event.type == "response.function_call_arguments.delta"]
            self.assertEqual(json.loads(events[-1].snapshot), ARGUMENTS)
            self.assertEqual([item.type for item in stream.get_final_response().output], ["reasoning", "function_call"])
        with client.responses.stream(input=ASKED, **GREEDY) as stream:
            self.assertEqual([event.delta for event in stream if event.type.endswith("delta")], ["It will", " snow."])

    def test_structured_output_is_parsed(self) -> None:
        self.assertEqual(client.responses.parse(input=ASKED, text_format=Report, **GREEDY).output_parsed.sky, "snow")

    def test_a_reply_that_is_cut_off_is_incomplete(self) -> None:
        *_, last = client.responses.create(input=ASKED, max_output_tokens=1, stream=True, **GREEDY)
        self.assertEqual((last.type, last.response.output[0].status), ("response.incomplete", "incomplete"))
        self.assertEqual(last.response.incomplete_details.reason, "max_output_tokens")

    def test_state_is_refused(self) -> None:
        with self.assertRaisesRegex(openai.BadRequestError, "previous_response_id.*stores nothing"):
            client.responses.create(input=ASKED, previous_response_id="resp_1", **GREEDY)
