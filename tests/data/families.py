"""For each family of models, a template of our own with the traits of the published one."""


def each(body, prompt, before=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + when("add_generation_prompt", prompt)


def when(condition, then, otherwise=""):
    return "{% if " + condition + " %}" + then + "{% else %}" + otherwise + "{% endif %}"


def calls(body):
    return "{% for c in m.tool_calls %}" + body + "{% endfor %}"


def refuse(condition, why):
    return when(condition, "{{ raise_exception('" + why + "') }}")


def block_after_last_question(block):
    return when(IS_ANSWER + " and 'user' not in messages[loop.index:]|map(attribute='role')|list", block)


IS_ANSWER = "m.role == 'assistant'"
IS_OFF = "enable_thinking is false"
NEWLINE = "{{ '\\n' }}"  # Jinja drops a plain one that follows a tag
TOOLS = when("tools", "<|tools|>{{ tools|tojson }}")
CALLS = calls("<call>{{ c.function.name }} {{ c.function.arguments|tojson }}")
HEADER, TO_ANSWER = "<|start|>{{ m.role }}\n", "<|start|>assistant\n"
BODY = "{{ m.content }}" + CALLS
THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
NO_THOUGHT = "<think>\n\n</think>\n\n"
REASONED = HEADER + block_after_last_question(THOUGHT) + BODY + "<|end|>\n"
ONE_CALL = refuse("m.tool_calls|length > 1", "one call at a time")
QUOTED = when("m.role == 'tool'", "{{ m.content|tojson }}", "{{ m.content|trim }}" + CALLS)


def with_answer_header(header, call):
    """The header follows only a user's turn. Thoughts are cut from finished answers."""
    answer = when("loop.previtem.role == 'user'", header) + "{{ m.content.split('</think>')[-1] }}"
    return when(IS_ANSWER, answer + call + "<|end|>", "<|{{ m.role }}|>{{ m.content }}")


TEMPLATES = {
    # A newline follows the end token.
    "qwen2.5": each(HEADER + BODY + "<|end|>\n", TO_ANSWER, TOOLS),
    # Only answers since the last question keep a think block. With thinking off, the prompt has an empty one.
    "qwen3": each(REASONED, TO_ANSWER + when(IS_OFF, NO_THOUGHT), TOOLS),
    # The same, and the prompt opens the block.
    "qwen3.5": each(REASONED, TO_ANSWER + when(IS_OFF, NO_THOUGHT, "<think>\n"), TOOLS),
    # A system turn is always added, content is trimmed, and a tool's result is quoted.
    "llama3.1": each(
        ONE_CALL + HEADER + QUOTED + "<|end|>", TO_ANSWER, "<s><|start|>system\n<|end|>" + TOOLS
    ),
    # It reads today's date.
    "llama4": each(HEADER + QUOTED + "<|end|>", TO_ANSWER, "<s>{{ strftime_now('%Y') }}" + TOOLS),
    # The prompt opens a think block that finished answers lack, and arguments must be text.
    "deepseek-v3": each(
        with_answer_header("<|assistant|>", calls("<call>{{ c.function.name + c.function.arguments }}")),
        when("messages[-1].role == 'user'", "<|assistant|><think>\n"),
    ),
    # An empty think block comes before every finished answer. Thinking is off unless asked for.
    "deepseek-v3.1": each(
        with_answer_header("<|assistant|><think></think>", CALLS),
        when("messages[-1].role == 'user'", "<|assistant|><think>" + when("not enable_thinking", "</think>")),
    ),
    # Channels, which content may not hold. A call, the last answer and earlier ones each end differently.
    "gpt-oss": each(
        refuse("'<|final|>' in m.content", "a channel in content")
        + "<|start|>{{ m.role }}"
        + when("loop.last and m.thinking", "<|analysis|>{{ m.thinking }}<|over|><|start|>assistant")
        + when(
            "m.tool_calls",
            CALLS + "<|call|>",
            when(IS_ANSWER, "<|final|>", "<|text|>")
            + "{{ m.content }}"
            + when("loop.last and " + IS_ANSWER, "<|end|>", "<|over|>"),
        ),
        "<|start|>assistant",
        "{{ strftime_now('%Y') }}" + TOOLS,
    ),
    # The assistant is called `model`, the system message joins the first question, and there are no tools.
    "gemma3": each(
        refuse("m.role == 'tool'", "roles must alternate")
        + when(
            "loop.first or loop.previtem.role != 'system'", "<|start|>" + when(IS_ANSWER, "model\n", "user\n")
        )
        + "{{ m.content|trim }}"
        + when("m.role == 'system'", NEWLINE, "<|end|>\n"),
        "<|start|>model\n",
    ),
    # No assistant header. The tools and the system message move to the last question. Ids have 9 characters.
    "mistral-nemo": each(
        calls(refuse("c.id|length != 9", "a bad id"))
        + when(
            "m.role == 'user'",
            when("m == messages|selectattr('role', 'eq', 'user')|list|last", TOOLS)
            + "<|user|>"
            + when("loop.last and messages[0].role == 'system'", "{{ messages[0].content }} ")
            + "{{ m.content }}<|over|>",
        )
        + when("m.role == 'tool'", "<|tool|>{{ m.tool_call_id }} {{ m.content }}<|over|>")
        + when(IS_ANSWER, BODY + "<|end|>"),
        "",
    ),
    # No end token: the next role's marker ends an answer. Turning thinking off changes every question.
    "glm4-moe": each(
        "<|{{ m.role }}|>\n"
        + when(IS_ANSWER, "<think>" + block_after_last_question("{{ m.reasoning_content }}") + "</think>\n")
        + BODY
        + when("m.role == 'user' and " + IS_OFF, " (be quick)"),
        "<|assistant|>" + when(IS_OFF, NEWLINE + "<think></think>"),
        TOOLS,
    ),
}
IS_ON = "enable_thinking is not false"
# Reasoning with other markers and in other places. They all end an answer with <|end|>.
REASONERS = {
    # The prompt opens a block that finished answers have only if they reason, and content has markers too.
    "cohere": each(
        HEADER
        + block_after_last_question(when("m.reasoning", "<|muse|>{{ m.reasoning }}<|mused|>"))
        + when(IS_ANSWER + " and m.content", "<|text|>{{ m.content }}<|over|>", BODY)
        + "<|end|>",
        TO_ANSWER + "<|muse|>" + when(IS_OFF, "<|mused|>"),
    ),
    # The model opens the block, which is written only before a call. A switch turns thinking on.
    "gemma4": each(
        HEADER
        + when("m.tool_calls and m.reasoning", "<|lane>thought\n{{ m.reasoning }}\n<lane|>")
        + BODY
        + "<|end|>",
        TO_ANSWER,
        when(IS_ON, "<|muse|>"),
    ),
    # Every finished answer has a block, which is empty unless it calls a tool.
    "kimi": each(
        HEADER
        + when(IS_ANSWER, "<think>{{ m.reasoning_content if m.tool_calls }}</think>")
        + BODY
        + "<|end|>",
        TO_ANSWER,
    ),
    # Reasoning is a part of the content.
    "ministral": each(
        HEADER
        + when(
            "m.content is string",
            "{{ m.content }}",
            "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}",
        )
        + CALLS
        + "<|end|>",
        TO_ANSWER,
    ),
    # Only the prompt shows a marker, and never the one that closes it.
    "olmo": each(HEADER + BODY + "<|end|>", TO_ANSWER + "<ponder>"),
    # The prompt opens the block with words, and words close it.
    "apriel": each(
        HEADER
        + block_after_last_question(when("m.reasoning", "{{ m.reasoning }}\nFinal: "))
        + BODY
        + "<|end|>",
        TO_ANSWER + "My steps: ",
    ),
    # An answer without a reasoning field is refused.
    "horizon": each(
        refuse(IS_ANSWER + " and m.reasoning is undefined", "no reasoning")
        + HEADER
        + block_after_last_question("<x:muse>{{ m.reasoning }}</x:muse>")
        + BODY
        + "<|end|>",
        TO_ANSWER + "<x:muse>",
    ),
}
# The token that ends an answer, and the one that ends a tool call if that is another.
ENDS = {name: ["<|end|>"] for name in TEMPLATES} | {
    "gpt-oss": ["<|end|>", "<|call|>"],
    "glm4-moe": ["<|user|>", "<|tool|>"],
}
