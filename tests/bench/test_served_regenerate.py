"""Regenerating through servers that fail. `tests/engines/test_serving.py` has the real ones."""

import itertools
import json
import shutil
import threading

import pytest

from draftsmith.data.template import load_template
from draftsmith.engines import dispatch
from draftsmith.engines.client import Expected, Server
from draftsmith.errors import UserError
from draftsmith.recipe.schema import Recipe, TargetSection
from draftsmith.regenerate.regeneration import regenerate
from draftsmith.run_directory import RunDirectory
from tests import tiny
from tests.bench.server import HANG_UP, is_greeting
from tests.features.helpers import Child, wait_for

ROWS = [{"prompt": "Why? " * number} for number in range(1, 9)]
KEY = "model-written-key"


@pytest.fixture
def make(tmp_path, tiny_target):
    def recipe(*servers, rows=ROWS, model=tiny_target, data=None, name="run", **options):
        path = tmp_path / "chats.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        urls = [getattr(server, "url", server) for server in servers]
        return Recipe(
            target={"model": model},
            data={"train": str(path)} | (data or {}),
            regenerate={"max_new_tokens": 4, "batch_size": 2, "urls": urls} | options,
            output_dir=tmp_path / name,
        )

    return recipe


def in_turn(faults):
    coming = iter(faults)
    return lambda body, reply: next(coming, None)


def file_of(recipe):
    regenerate(recipe)
    return RunDirectory.of(recipe).regenerated.read_bytes()


@pytest.fixture
def local(make):
    return file_of(make(name="local"))


def test_turns_tools_and_thinking_come_out_as_they_do_locally(make, serve, tmp_path):
    terse = str(tiny.save_target(tmp_path / "terse", eos_token_id=list(range(170, 272))))
    template = tmp_path / "template.jinja"
    template.write_text("{{ tools | tojson if tools }}" + tiny.CHATML + "{{ '<think>' if thinking }}")
    rows = [{"turns": ["One", "Two", "Three"]}, {"prompt": "Time?", "tools": [{"name": "clock"}]}]
    data = {"chat_template": template, "template_options": {"thinking": True}}
    options = {"rows": rows, "model": terse, "data": data, "max_new_tokens": 40}
    server = serve(folder=terse)
    assert file_of(make(server, **options)) == file_of(make(name="local", **options))
    prompts = [server.tokenizer.decode(body["prompt"]) for body in server.asked]
    assert len(prompts) == 4 and all(prompt.endswith("<think>") for prompt in prompts)
    assert sum("clock" in prompt for prompt in prompts) == 1


def test_every_kind_of_passing_failure_is_retried(make, serve, local):
    aborted = json.dumps({"choices": [{"token_ids": [1], "finish_reason": "abort"}]})
    faults = [(500, "oops"), None, (429, "later"), HANG_UP, None, (200, '{"choi'), (200, aborted), (503, "")]
    server = serve(in_turn(faults))
    assert file_of(make(server)) == local
    assert len(server.asked) >= len(ROWS) + 5  # the first two met the greeting


def test_servers_work_at_once_and_one_may_die(make, serve, local):
    together, arrivals = threading.Barrier(4), itertools.count()

    def meet(body, reply):
        if not is_greeting(body) and next(arrivals) < 4:
            together.wait(300)

    dying = serve(lambda body, reply: None if is_greeting(body) else meet(body, reply) or HANG_UP)
    working = serve(meet)
    assert file_of(make(dying, working)) == local
    assert len(working.asked) == len(ROWS) and not together.broken


def test_a_lost_server_ends_the_job_and_another_finishes_it(make, serve, local, monkeypatch):
    monkeypatch.setattr(dispatch, "PATIENCE", 0)
    lost = serve(lambda body, reply: (500, "engine died") if len(lost.asked) > 3 else None)
    with pytest.raises(UserError, match="status 500, engine died"):
        regenerate(make(lost, batch_size=1))
    assert file_of(make(other := serve())) == local and len(other.asked) == len(ROWS) - 3


def test_a_killed_job_resumes_with_no_row_lost_or_doubled(make, serve, local):
    killed, arrivals = threading.Event(), itertools.count()

    def hold_all_but_three(body, reply):
        if not is_greeting(body) and next(arrivals) >= 3:
            killed.wait(300)

    recipe = make(serve(hold_all_but_three))
    path = RunDirectory.of(recipe).regenerated
    with Child(regenerate, recipe):
        wait_for(lambda: path.exists() and path.read_bytes().count(b"\n") == 3, 300)
    killed.set()
    assert file_of(make(other := serve())) == local and len(other.asked) == len(ROWS) - 3


def test_a_finished_file_needs_no_server(make, serve):
    whole = file_of(make(server := serve()))
    server.close()
    assert file_of(make(server)) == whole


def test_a_refused_row_is_counted_and_many_end_the_job(make, serve, monkeypatch):
    def refusing(length):
        return serve(
            lambda body, _: (
                (400, "too long") if not is_greeting(body) and len(body["prompt"]) > length else None
            )
        )

    summary = regenerate(make(refusing(55)))
    assert summary["rows"] == 7
    assert summary["dropped"]["the server refuses it"]["places"][0].endswith("chats.jsonl:8")
    monkeypatch.setattr("draftsmith.regenerate.regeneration.MAX_REFUSED", 3)
    with pytest.raises(UserError, match=r"after 4 refusals.*too long"):
        regenerate(make(refusing(0), name="other"))


def failing_on(serve, text, outcome=(500, "oops")):
    def fault(body, reply):
        if not is_greeting(body) and text in server.tokenizer.decode(body["prompt"]):
            return outcome

    server = serve(fault)
    return server


@pytest.mark.parametrize("outcome", [(500, "oops"), HANG_UP])
def test_a_row_that_always_fails_is_dropped_even_when_it_is_the_only_one_left(make, serve, local, outcome):
    recipe = make(failing_on(serve, "Why? " * 8, outcome))
    for generated in (7, 0):
        summary = regenerate(recipe)
        assert (summary["generated"], summary["rows"]) == (generated, 7)
        assert summary["dropped"]["the server refuses it"]["places"] == [f"{recipe.data.train[0]}:8"]
    assert file_of(make(serve())) == local


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_costs_no_row(make, serve, local, status):
    refusals = itertools.count()

    def busy(body, reply):
        is_last = not is_greeting(body) and "Why? " * 8 in server.tokenizer.decode(body["prompt"])
        return (status, "busy") if is_last and next(refusals) < 3 * dispatch.MAX_STRIKES else None

    server = serve(busy)
    assert file_of(make(server)) == local


def test_a_server_that_fails_for_everything_drops_no_row_and_ends_the_job(make, serve, monkeypatch):
    monkeypatch.setattr(dispatch, "PATIENCE", 1)
    server = failing_on(serve, "")
    with pytest.raises(UserError, match="failed: status 500"):
        regenerate(make(server, rows=ROWS[:1]))


def test_a_dropped_row_stays_out_once_training_has_begun(make, serve):
    recipe = make(failing_on(serve, "Why? " * 8))
    trained_on = file_of(recipe)
    (recipe.output_dir / "checkpoints/step-00000001").mkdir(parents=True)
    summary = regenerate(make(mended := serve()))
    assert RunDirectory.of(recipe).regenerated.read_bytes() == trained_on and not mended.keys
    assert "oops" in summary["dropped"]["the server refuses it"]["detail"]


def test_a_target_that_only_a_server_holds_is_known_by_name_until_its_weights_come(
    make, serve, tiny_target, tmp_path
):
    here = shutil.copytree(tiny_target, tmp_path / "here", ignore=shutil.ignore_patterns("*.safetensors"))
    recipe = make(serve(), model=str(here), served_model=tiny_target)
    assert regenerate(recipe)["generated"] == len(ROWS)
    with pytest.raises(UserError, match=r"made with target\.model"):
        regenerate(make(model=str(shutil.copytree(here, tmp_path / "other"))))
    shutil.copytree(tiny_target, here, dirs_exist_ok=True)
    assert regenerate(recipe)["resumed"] == len(ROWS)
    tiny.save_target(here, seed=1)
    with pytest.raises(UserError, match="other weights"):
        regenerate(recipe)


def test_another_owners_model_of_the_same_name_is_refused(serve, tiny_target):
    template = load_template(TargetSection(model=tiny_target))
    server = serve(id="tuner/model-8b")
    with pytest.raises(UserError, match="serves tuner/model-8b, not maker/model-8b"):
        Server(server.url, Expected("maker/model-8b", template), 300)
    assert Server(server.url, Expected("Tuner/Model-8B", template), 300).model.id == "tuner/model-8b"


def test_a_server_without_token_ids_has_its_text_tokenised(make, serve, caplog):
    def only_text(body, reply):
        reply["choices"] = [{"text": "Hi", "finish_reason": "stop"}]

    server = serve(only_text)
    answer = json.loads(file_of(make(server, rows=ROWS[:1])))["messages"][1]
    assert answer["token_ids"] == server.tokenizer.encode("Hi<|im_end|>") and "no token ids" in caplog.text


def test_sampled_rows_have_seeds_of_their_own_that_a_retry_keeps(make, serve):
    server = serve(lambda body, reply: (500, "") if len(server.asked) == 1 else None)
    regenerate(make(server, rows=ROWS[:1] * 2, temperature=0.7, top_k=5, batch_size=1))
    failed, twin, retried = server.asked
    assert failed == retried and failed["seed"] != twin["seed"]
    assert (failed["temperature"], failed["top_k"], failed["repetition_penalty"]) == (0.7, 5, 1)


def test_another_model_is_refused_until_it_is_named(make, serve, tiny_target):
    server = serve(id=tiny_target, root="/models/tuned/" + tiny_target.rpartition("/")[2])
    with pytest.raises(UserError, match=r"\(from /models/tuned.*regenerate\.served_model"):
        regenerate(make(server))
    with pytest.raises(UserError, match="not absent"):
        regenerate(make(server, served_model="absent"))
    assert not server.asked
    assert regenerate(make(server, served_model=tiny_target))["rows"] == len(ROWS)


def test_another_tokenizer_or_a_short_context_is_refused(make, serve):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["lighthouse"])

    def hide_ids(body, reply):
        del reply["choices"][0]["prompt_token_ids"]

    def beyond_the_vocabulary(body, reply):
        reply["choices"][0]["token_ids"] = [272]

    for server, message in (
        (serve(tokenizer=tokenizer), "another tokenizer"),
        (serve(hide_ids, tokenizer=tokenizer), "another tokenizer"),
        (serve(beyond_the_vocabulary), "token 272"),
        (serve(max_model_len=512), r"512 tokens at most.*data\.max_length"),
    ):
        with pytest.raises(UserError, match=message):
            regenerate(recipe := make(server))
        assert not RunDirectory.of(recipe).regenerated.read_bytes()


def test_only_our_key_is_sent_and_it_is_never_shown(make, serve, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    regenerate(make(unasked := serve(), name="unasked"))
    monkeypatch.setenv("DRAFTSMITH_API_KEY", KEY)
    faults = [None, (500, f"{KEY} is busy")]
    server = serve(in_turn(faults))
    stored = file_of(make(server)).decode()
    assert (unasked.keys, server.keys) == ({None}, {f"Bearer {KEY}"})
    with pytest.raises(UserError, match="DRAFTSMITH_API_KEY") as refused:
        regenerate(make(serve(lambda body, reply: (401, f"{KEY} is wrong")), name="wrong"))
    assert "is busy" in caplog.text and KEY not in stored + caplog.text + str(refused.value)


def test_a_wrong_url_is_explained(make, serve):
    server = serve(lambda body, reply: HANG_UP)
    for url, message in (
        (server.url.removeprefix("http://"), "not a server's URL"),
        (server.url.replace("//", f"//me:{KEY}@"), "no password"),
        (server.url + "/chat", "status 404.*Check the URL"),
        (server.url.removesuffix("/v1"), "/v1 failed: no answer"),
    ):
        with pytest.raises(UserError, match=message) as refused:
            regenerate(make(url))
        assert KEY not in str(refused.value)
