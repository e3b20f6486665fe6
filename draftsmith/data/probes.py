"""A small chat that shows what a template puts around an answer."""

MARK, THOUGHT, ASKED, RETURNED = "Q7probe7Q", "Q7thought7Q", "Q7question7Q", "Q7result7Q"
VALUE = "Q7value7Q"
QUESTION = {"role": "user", "content": ASKED}
ANSWER = {"role": "assistant", "content": MARK}
CALL = {"id": "call_1", "type": "function", "function": {"name": MARK, "arguments": {"key": VALUE}}}
CALLING: dict = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": RETURNED, "tool_call_id": "call_1"}
