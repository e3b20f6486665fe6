"""Run beside vLLM, which installs mistral-common: our samples have the ids that it gives."""

import shutil
import sys
from pathlib import Path

import mistral_common
from transformers import AutoTokenizer, MistralConfig

from draftsmith.data.rows import Chat
from draftsmith.data.template import load_template
from draftsmith.recipe.schema import TargetSection

folder = Path(sys.argv[1])
shutil.copy(Path(mistral_common.__file__).parent / "data/tekken_240911.json", folder / "tekken.json")
MistralConfig(vocab_size=131072).save_pretrained(folder)
theirs, ours = AutoTokenizer.from_pretrained(folder), load_template(TargetSection(model=str(folder)))
assert type(theirs).__name__ == "MistralCommonBackend"

turns = ["Be brief.", "Où est Tokyo?", "In 日本.", "And 2 + 2?\n", "It is 4."]
roles = ["system", "user", "assistant", "user", "assistant"]
messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=True)]
for sample, turn in zip(ours.samples(Chat(messages)), (2, 4), strict=True):
    prompt = theirs.apply_chat_template(messages[:turn], return_dict=False)
    answer = [*theirs.encode(turns[turn], add_special_tokens=False), theirs.eos_token_id]
    assert sample.tokens == prompt + answer, (sample.tokens, prompt + answer)
    assert sample.mask == [False] * len(prompt) + [True] * len(answer)
assert ours.tokenizer.encode("Plain text") == theirs.encode("Plain text")
