import time

from openai.types.responses.response_content_part_added_event import PartReasoningText

__all__ = ["PartReasoningText", "get_steady_clock_now_in_seconds"]

get_steady_clock_now_in_seconds = time.monotonic
