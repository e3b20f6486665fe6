"""Model-written chats, and templates that each have one of the difficulties of published ones."""

import json
import os
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from draftsmith.data.rows import parse_row
from draftsmith.data.template import ChatTemplate

CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments|tojson }}{% endfor %}"
TOOLS = "{% if tools %}<|tools|>{{ tools|tojson }}{% endif %}"

# A newline follows the end token.
PLAIN = (
    TOOLS + "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}" + CALLS + "<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Only the last reply has a think block. With thinking off, the prompt holds an empty one.
THINKS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
# The prompt opens a think block that finished replies lack, and arguments must be text.
OPENS_THINK = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    "{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|><think>\n{% endif %}"
)
# No end token: the next role's marker ends a reply.
NO_END = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}" + CALLS + "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# No assistant header, a system message that only a prompt shows, and call ids of nine characters.
NO_HEADER = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}{% for c in m.tool_calls %}"
    "{% if c.id|length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    "{{ c.function.name }}{% endfor %}<|end|>"
    "{% elif m.role != 'system' %}<|user|>{% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }} {% endif %}{{ m.content }}<|over|>{% endif %}{% endfor %}"
)
# Reads the date, has channels that content may not hold, and ends the last reply with another token.
CHANNELS = (
    "{{ strftime_now('%Y-%m-%d') }}{% for m in messages %}"
    "{% if '<|final|>' in m.content %}{{ raise_exception('a channel in content') }}{% endif %}"
    "<|start|>{{ m.role }}{% if m.role == 'assistant' %}{% if loop.last and m.thinking %}"
    "<|analysis|>{{ m.thinking }}<|over|>{% endif %}<|final|>{% endif %}{{ m.content }}"
    "{{ '<|end|>' if loop.last and m.role == 'assistant' else '<|over|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
ORIGINS = ["ours", "published"] if "DRAFTSMITH_TEST_DATA" in os.environ else ["ours"]
WEATHER = {
    "name": "weather",
    "description": "Look up the weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}},
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def calling(city, name="call_a"):
    function = {"name": "weather", "arguments": {"city": city}}
    return assistant("", tool_calls=[{"id": name, "type": "function", "function": function}])


def result(content, name="call_a"):
    return {"role": "tool", "content": content, "tool_call_id": name}


TRACE = [
    *[user("Cold?"), calling("Oslo"), result("Snow"), assistant("It is.")],
    *[user("And here?"), calling("Lima", "b"), result("Sun", "b"), assistant("It is not.")],
]
TRACE_ROW = {
    "messages": TRACE,
    "tools": [{"type": "function", "function": {"name": "weather"}}],
    "chat_template_kwargs": {"effort": "low"},
}
TRACE_TEMPLATE = "{{ effort }}" + PLAIN


def make_template(text, stops=("<|end|>",), **options):
    """With a tokenizer that has merges, so that a token can span the seam between prompt and answer."""
    markers = re.findall(r"<[|\uff5c][^<>{} ]+[|\uff5c]>|<\w+_of_turn>|\[/?INST\]", text)
    special = sorted({*markers, *stops, "<s>", "<|user|>", "<|assistant|>", "<|tool|>"})
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    core.train_from_iterator(["\n\n", "\nAnswer", "Question", "assistant", "think"], trainer)
    core.add_special_tokens(special)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token=stops[0], chat_template=text
    )
    return ChatTemplate(tokenizer, None, options, tokenizer.convert_tokens_to_ids(list(stops)))


def marked(template, messages, **row):
    """Each sample as text, with its supervised tokens in ⟦ ⟧."""
    texts = []
    for sample in template.samples(parse_row({"messages": messages, **row})):
        pieces = [template.tokenizer.decode([token]) for token in sample.tokens]
        text = "".join(f"⟦{p}⟧" if flag else p for p, flag in zip(pieces, sample.mask, strict=True))
        texts.append(text.replace("⟧⟦", ""))
    return texts


def answers(samples):
    """(ids before it, its ids) for each supervised run."""
    for sample in samples:
        for run in re.finditer(b"\1+", bytes(sample.mask)):
            yield sample.tokens[: run.start()], sample.tokens[run.start() : run.end()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return str(path)


def numbered(count, word="question"):
    return [{"messages": [user(f"{word} {n}"), assistant(f"answer {n}")]} for n in range(count)]


def write_function_calls(folder):
    """One chat in the two layouts of published files, which keep tools and arguments as JSON text."""
    arguments = {"city": "Oslo"}
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "weather", "arguments": json.dumps(arguments)},
    }
    messages = [
        user("Is it cold?"),
        assistant(None, tool_calls=[call]),
        result("-3", "1"),
        assistant("It is."),
    ]
    tools = [{"type": "function", "function": WEATHER}]
    write_lines(folder / "openai-function-calls.jsonl", [{"messages": messages, "tools": tools}])
    turns = [
        {"from": "human", "value": "Is it cold in Oslo?"},
        {"from": "function_call", "value": json.dumps({"name": "weather", "arguments": arguments})},
        {"from": "observation", "value": '{"degrees": -3}'},
        {"from": "gpt", "value": "It is."},
    ]
    row = {"conversations": turns, "tools": json.dumps([WEATHER])}
    write_lines(folder / "sharegpt-function-calls.jsonl", [row])
    return folder


def outside_data(name):
    if "DRAFTSMITH_TEST_DATA" not in os.environ:
        pytest.skip("DRAFTSMITH_TEST_DATA is not set")
    return Path(os.environ["DRAFTSMITH_TEST_DATA"], name)
