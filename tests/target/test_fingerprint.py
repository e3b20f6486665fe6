import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from draftsmith.errors import UserError
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.fingerprint import fingerprint_target, fingerprint_tensors
from tests import tiny


def fingerprint(model):
    return fingerprint_target(TargetSection(model=str(model)))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Large enough that its MLPs, embedding and head are sampled rather than read whole."""
    shape = {"vocab_size": 8000, "intermediate_size": 1024, "num_hidden_layers": 3}
    return tiny.save_target(tmp_path_factory.mktemp("original"), **shape)


@pytest.fixture
def copy(original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "copy")
    assert fingerprint(folder) == fingerprint(original)
    return folder


def test_a_change_to_any_tensor_shows_though_its_first_row_stays(original, copy):
    weights, seen = load_file(original / "model.safetensors"), {fingerprint(original)}
    for name, tensor in weights.items():
        changed = tensor.clone()
        changed[len(tensor) // 2 : len(tensor) * 3 // 4] += 1e-3
        save_file(weights | {name: changed}, copy / "model.safetensors")
        seen.add(fingerprint(copy))
    assert len(seen) == len(weights) + 1


@pytest.mark.parametrize("row", [700, 7000])
def test_one_retrained_row_of_an_added_token_shows(original, copy, row):
    weights = load_file(original / "model.safetensors")
    weights["model.embed_tokens.weight"][row, 5] += 1e-3
    save_file(weights, copy / "model.safetensors")
    assert fingerprint(copy) != fingerprint(original)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
        ("config.json", {"rms_norm_eps": 1e-3}),
        ("config.json", {"eos_token_id": 3}),
        ("generation_config.json", {"eos_token_id": [257, 3]}),
        ("tokenizer_config.json", {"eos_token": "<|im_start|>"}),
    ],
)
def test_other_settings_or_end_tokens_show(original, copy, file, changes):
    edit_json(copy / file, **changes)
    assert fingerprint(copy) != fingerprint(original)


def test_touching_respelling_and_resharding_change_nothing(original, copy):
    os.utime(copy / "model.safetensors", (1, 1))
    older = {"rope_parameters": None, "rope_theta": 10000, "transformers_version": "4.40.0"}
    edit_json(copy / "config.json", **older, use_cache=False)
    assert fingerprint(copy) == fingerprint(original)
    (copy / "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(original).save_pretrained(copy, max_shard_size="200KB")
    assert len(list(copy.glob("*.safetensors"))) > 3
    assert fingerprint(copy) == fingerprint(original)


@pytest.mark.parametrize("is_archive", [True, False])
def test_pickled_weights_with_their_tied_head_are_the_same_target(tmp_path, is_archive):
    folder = tiny.save_target(tmp_path, tie_word_embeddings=True, vocab_size=4000)
    before, weights = fingerprint(folder), AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_archive)
    (folder / "model.safetensors").unlink()
    assert "lm_head.weight" in weights and fingerprint(folder) == before


def test_quantised_codes_and_their_scales_both_count(original, copy):
    weights, seen = load_file(original / "model.safetensors"), set()
    name = "model.layers.1.mlp.up_proj.weight"
    for gain, scale in ((1, 1.0), (2, 1.0), (1, 2.0)):
        stored = {name: (weights[name] * gain).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(scale)}
        save_file(weights | stored, copy / "model.safetensors")
        seen.add(fingerprint(copy))
    assert len(seen) == 3


def test_cut_or_missing_weights_are_named(copy):
    os.truncate(copy / "model.safetensors", 100_000)
    with pytest.raises(UserError, match=r"Cannot read model\.safetensors"):
        fingerprint(copy)
    (copy / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        fingerprint(copy)


def test_tensors_in_memory_count_whole_and_in_any_order():
    tensors = {"a": torch.zeros(300, 300, dtype=torch.bfloat16), "b": torch.tensor(True)}
    before = fingerprint_tensors(tensors)
    assert fingerprint_tensors(dict(reversed(tensors.items()))) == before
    tensors["a"][123, 45] = 1
    assert fingerprint_tensors(tensors) != before


def test_a_target_with_code_of_its_own_is_told_apart_without_running_it(copy):
    (copy / "own.py").write_text("raise SystemExit('This code was run.')")
    edit_json(copy / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    edit_json(copy / "config.json", rope_parameters={"rope_theta": 5e5})
    before = fingerprint(copy)
    edit_json(copy / "config.json", rope_parameters={"rope_theta": 1e6})
    assert fingerprint(copy) != before


class Hub(ThreadingHTTPServer):
    """A loopback stand-in for the Hub with one model, whose commits are folders."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.commits, self.weight_bytes = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        *_, revision, name = self.path.split("/")
        number = len(self.server.commits) - 1 if revision == "main" else int(revision)
        path = self.server.commits[number] / name
        content = whole = path.read_bytes() if path.exists() else b""
        if wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            content = whole[first : last + 1]
        self.send_response(404 if not whole else 206 if wanted else 200)
        self.send_header("X-Repo-Commit", f"{number:040d}")
        self.send_header("ETag", hashlib.sha256(whole).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        if not whole:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            if name.endswith(".safetensors"):
                self.server.weight_bytes.append(len(content))
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.shutdown()
    server.server_close()


def test_a_hub_id_is_sampled_once_without_a_download_and_followed_when_it_moves(
    hub, original, copy, monkeypatch
):
    hub.commits.append(original)
    assert fingerprint("org/model") == fingerprint(original)
    assert 0 < sum(hub.weight_bytes) < (original / "model.safetensors").stat().st_size / 2

    weights = load_file(original / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] += 1e-3
    save_file(weights, copy / "model.safetensors")
    hub.commits.append(copy)
    assert fingerprint("org/model") == fingerprint(copy) != fingerprint(original)

    hub.weight_bytes.clear()
    for is_offline in (False, True):
        monkeypatch.setattr("draftsmith.target.fingerprint._known", {})  # as in a new process
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert fingerprint("org/model") == fingerprint(copy) and not hub.weight_bytes
