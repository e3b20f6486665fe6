"""Made-up folders, and a page as an HTML parser sees it."""

import json
from collections import defaultdict
from html.parser import HTMLParser

from draftsmith.recipe.schema import Recipe
from draftsmith.run_directory import RunDirectory


class Page(HTMLParser):
    """`page[name]` is the text inside the elements with that id or tag."""

    def __init__(self, path):
        super().__init__()
        self.texts, self.open, self.elements = defaultdict(str), [], []
        self.feed(path.read_text(encoding="utf-8"))
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag != "meta":
            self.open.append((tag, dict(attributes).get("id")))

    def handle_endtag(self, tag):
        self.handle_data(" " * (tag in ("td", "th")))
        assert self.open.pop()[0] == tag

    def handle_data(self, data):
        for name in {name for names in self.open for name in names}:
            self.texts[name] += data

    def __getitem__(self, name):
        return " ".join(self.texts[name].split())

    def attributes(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]


def validation(length, loss=2.0):
    return {"loss": loss, "acceptance_length": length, "acceptance_per_position": [length - 1]}


def logged(step, loss=2.0, capture=3.0, **more):
    seconds = {"capture": capture, "draft": 1.0}
    line = {"step": step, "loss": loss, "acceptance_length": 1.5, "tokens_per_s": 100.0}
    return line | {"seconds_per_step": seconds} | more


def write_run(folder, lines=(), model="model", init_from=None):
    (folder / "draft").mkdir(parents=True)
    draft = {"algorithm": "dflash", "init_from": init_from}
    recipe = Recipe(target={"model": model}, draft=draft, data={"train": "chats"}, output_dir=folder)
    RunDirectory.of(recipe).write_recipes(recipe, recipe)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "draft/config.json").write_text("{}")
    return folder


def bench_result(draft, speedups, text="text"):
    """`speedups` gives, for each concurrency, those with 1, 2, ... draft tokens."""
    runs = [
        {"concurrency": concurrency, "draft_tokens": tokens, "speedup": speedup}
        | {"tokens_per_s": 100 * speedup, "ms_per_token": 10 / speedup}
        | {"acceptance_length": 1.5 if tokens else None}
        for concurrency, each in speedups.items()
        for tokens, speedup in enumerate([1.0, *each])
    ]
    result = {"version": 1, "engine": text, "target": text, "draft": str(draft), "runs": runs}
    return result | {"warnings": [text], "serve_commands": {"vllm": text}}


def eval_result(draft, text="text", **changes):
    groups = [{"name": text, "acceptance_length": 1.75, "rounds": 4}]
    return {
        "target": text,
        "draft": str(draft),
        "acceptance_length": 1.75,
        "acceptance_per_position": [0.5, 0.25],
        "acceptance_by_category": groups,
        "acceptance_by_context": groups,
        "longest_context": 100,
        "warnings": [],
        "temperature": 0.0,
        "answers": 1,
        "sample": {"prompt": text, "answer": text * 2, "accepted": "." * len(text) + "^" * len(text)},
    } | changes
