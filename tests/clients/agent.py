"""What the scripted agent of tests/src/agent.rs is asked, and what it says."""

from typing import Any, Literal

import pydantic
from served import CITY

ASKED = "What is the weather in Oslo?"
USER: Any = {"role": "user", "content": ASKED}
THOUGHT, ARGUMENTS, ANSWER = "I need the forecast.", {"city": "Oslo", "days": 2}, "It will snow."
TOO_LONG = "? " * 2000

RESPONSES_TOOLS: Any = [{"type": "function", "name": "forecast", "parameters": CITY, "strict": False}]
ANTHROPIC_TOOLS: Any = [{"name": "forecast", "description": "The weather", "input_schema": CITY}]


class Report(pydantic.BaseModel):  # type: ignore[misc]
    sky: Literal["snow"]
