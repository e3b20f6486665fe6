"""The command that starts each engine, and the master."""

import json
import os
import subprocess
import sys
from importlib.resources import files

from draftsmith.engines.processes import split_args
from draftsmith.engines.versions import MIN_CAPTURE_VERSIONS, check_engine_version
from draftsmith.errors import UserError
from draftsmith.recipe.schema import EngineSection, Recipe
from draftsmith.target.info import CaptureSpec
from draftsmith.transport.store import import_mooncake

SPARE_POSITIONS = 8  # engines keep some of their context for the answer
PLUGIN = "draftsmith.engines.vllm.plugin"
SERVER_KEYS = {"tensor_parallel", "pipeline_parallel", "expert_parallel", "timeout"}
ENVIRONMENT_CHECK = """
import importlib.metadata, importlib.util, sys
importlib.metadata.version("draftsmith")
if not importlib.util.find_spec(sys.argv[1]):
    sys.exit(f"No module named {sys.argv[1]}")
from draftsmith.transport.store import import_mooncake
import_mooncake()
"""


def master_command(host: str, port: int, metrics_port: int) -> list[str]:
    import_mooncake()
    return [
        str(files("mooncake") / "mooncake_master"),
        *(f"--rpc_address={host}", f"--rpc_port={port}", "--rpc_thread_num=4"),
        *("--metrics_host=127.0.0.1", f"--metrics_port={metrics_port}"),
        "--default_kv_lease_ttl=600000",  # milliseconds; a read that outlasts its lease fails
    ]


def check_engine(section: EngineSection) -> None:
    """What would otherwise fail only after a model has loaded, or not at all."""
    if section.backend == "sglang" and section.pipeline_parallel > 1:
        raise UserError(
            "SGLang cannot capture with pipeline parallelism. Use engine.tensor_parallel, or the vllm or "
            "transformers backend."
        )
    if section.backend == "transformers" and section.args:
        raise UserError("engine.args is for vLLM and SGLang. Remove it.")
    if section.backend == "vllm" and os.environ.get("VLLM_API_KEY"):
        raise UserError("With VLLM_API_KEY set, vLLM would refuse the trainers, which send no key. Unset it.")
    python = str(section.python or sys.executable)
    split_args(section.args)
    try:
        done = subprocess.run(
            [python, "-c", ENVIRONMENT_CHECK, section.backend], capture_output=True, text=True
        )
    except OSError as error:
        raise UserError(f"Cannot run engine.python, {python}: {error.strerror}.") from None
    if done.returncode:
        cause = (
            done.stderr.strip().rpartition("\n")[2].removeprefix("draftsmith.errors.UserError: ").rstrip(".")
        )
        raise UserError(
            f"{python} cannot run the {section.backend} engine: {cause}. "
            f"Set engine.python to an environment with {section.backend}, Mooncake and Draftsmith "
            "(pip install --no-deps PATH, with the path of its checkout or wheel)."
        )
    if section.backend in MIN_CAPTURE_VERSIONS:
        check_engine_version(python, section.backend, MIN_CAPTURE_VERSIONS[section.backend], "Capture")


def engine_variables(section: EngineSection) -> dict[str, str]:
    if section.backend != "vllm":
        return {}
    # Trainers often run with expandable segments, with which vLLM refuses any connector.
    name = "PYTORCH_CUDA_ALLOC_CONF"
    allocator = os.environ.get(name, "").replace("expandable_segments:True", "expandable_segments:False")
    any_pack = {"VLLM_MAX_COMPLETION_PROMPTS": "1000000"}  # else 1,024 samples at most
    return any_pack | ({name: allocator} if allocator else {})


def engine_command(recipe: Recipe, spec: CaptureSpec, longest: int, host: str, port: int) -> list[str]:
    section, dtype = recipe.engine, str(spec.target.dtype).removeprefix("torch.")
    command = [str(section.python or sys.executable)]
    if section.backend == "transformers":
        ranks = section.tensor_parallel * section.pipeline_parallel
        if ranks > 1:
            command += ["-m", "draftsmith.engines.transformers.torchrun", f"--nproc-per-node={ranks}"]
        # Only what it needs: other users of the node can read a command line, and a recipe may hold secrets.
        told = {
            "target": recipe.target.model_dump(mode="json") | {"dtype": dtype},
            "engine": section.model_dump(include=SERVER_KEYS),
            "aux_layers": spec.aux_layers,
            "compile": recipe.train.compile,
        }
        return [*command, "-m", "draftsmith.engines.transformers.server", json.dumps(told), host, str(port)]
    flags = _vllm_flags if section.backend == "vllm" else _sglang_flags
    command += ["-m", *flags(recipe, spec, longest + SPARE_POSITIONS)]
    command += ["--host", host, "--port", str(port), "--dtype", dtype]
    if recipe.target.trust_remote_code:
        command.append("--trust-remote-code")
    return command + split_args(section.args)


def _vllm_flags(recipe: Recipe, spec: CaptureSpec, context: int) -> list[str]:
    section = recipe.engine
    layers = {"eagle_aux_hidden_state_layer_ids": [*spec.aux_layers, spec.target.layers]}
    capture = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
    connector = {"kv_connector": "Connector", "kv_connector_module_path": PLUGIN, "kv_role": "kv_producer"}
    pipeline = ["--no-async-scheduling", "--scheduler-cls", f"{PLUGIN}.DraftlessScheduler"]
    return [
        *("vllm.entrypoints.cli.main", "serve", recipe.target.model, "--max-model-len", str(context)),
        *("--speculative-config", json.dumps(capture | {"draft_model_config": {"hf_config": layers}})),
        *("--kv-transfer-config", json.dumps(connector), "--generation-config", "vllm"),
        *("--tensor-parallel-size", str(section.tensor_parallel)),
        *("--pipeline-parallel-size", str(section.pipeline_parallel)),
        *pipeline * (section.pipeline_parallel > 1),
        *["--enable-expert-parallel"] * section.expert_parallel,
    ]


def _sglang_flags(recipe: Recipe, spec: CaptureSpec, context: int) -> list[str]:
    section = recipe.engine
    # This only picks the model's capture hook: the one that will serve the draft.
    hook = spec.serving_methods.get("sglang", "EAGLE3")
    return [
        *("sglang.launch_server", "--model-path", recipe.target.model, "--context-length", str(context)),
        *("--enable-return-aux-hidden-states", "--speculative-algorithm", hook),
        *("--return-aux-hidden-state-layer-ids", *(str(layer - 1) for layer in spec.aux_layers)),
        "--disable-radix-cache",  # a hit would leave out the prefix's rows
        "--disable-overlap-schedule",  # the next batch could overwrite the final states before they are read
        *("--tp-size", str(section.tensor_parallel)),
        *["--ep-size", str(section.tensor_parallel)] * section.expert_parallel,
    ]
