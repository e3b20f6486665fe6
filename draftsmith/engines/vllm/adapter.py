"""How vLLM is started, asked and read."""

import json
import os
import re
from collections import Counter

from draftsmith.engines.adapter import Acceptance, ServingEngine
from draftsmith.engines.vllm import targets
from draftsmith.errors import UserError
from draftsmith.models.config import DraftConfig
from draftsmith.recipe.schema import EngineSection
from draftsmith.target.info import CaptureSpec

PLUGIN = "draftsmith.engines.vllm.plugin"
DEFAULT_VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",  # otherwise it finds its address by way of a public DNS server
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",  # the context has spare positions, which are never run
}
COUNTER = re.compile(
    r"^vllm:spec_decode_num_(?:drafts|accepted_tokens_per_pos)_total"
    r'\{(?:.*\bposition="(\d+)")?.*\} ([\d.e+]+)$',
    re.MULTILINE,
)
ROUNDS = -1  # stands for the counter that has no position


class Vllm(ServingEngine):
    key = "vllm"
    name = "vLLM"
    checked_version = "0.36.0"
    min_capture_version = "0.30.0"  # the plugin needs 0.29's cache layout, and 0.30 for pipelines
    module = "vllm.entrypoints.cli.main"
    program = "vllm"
    norms_final_state = False

    def hands_over_states(self, architecture: str, method: str | None) -> bool | None:
        """Without a class for a target, vLLM tries transformers' behind the same interface."""
        if architecture in targets.WITH_INTERFACE:
            return True
        return False if architecture in targets.WITHOUT_INTERFACE else None

    def drafts_for(self, architecture: str) -> bool:
        return architecture in targets.WITH_INTERFACE

    def can_capture(self, architecture: str, method: str | None) -> bool:
        return architecture not in targets.WITHOUT_FINAL_STATE and super().can_capture(architecture, method)

    def check_capture(self, section: EngineSection) -> None:
        super().check_capture(section)
        if os.environ.get("VLLM_API_KEY"):
            raise UserError("With VLLM_API_KEY set, vLLM would refuse the trainers' requests. Unset it.")

    def variables(self, for_capture: bool) -> dict[str, str]:
        variables = {name: os.environ.get(name, value) for name, value in DEFAULT_VARIABLES.items()}
        if not for_capture:
            return variables | {"VLLM_API_KEY": ""}
        # Trainers often run with expandable segments, with which vLLM refuses any connector.
        if allocator := os.environ.get("PYTORCH_CUDA_ALLOC_CONF"):
            allocator = allocator.replace("expandable_segments:True", "expandable_segments:False")
            variables["PYTORCH_CUDA_ALLOC_CONF"] = allocator
        return variables | {"VLLM_MAX_COMPLETION_PROMPTS": "1000000"}  # else a pack is held to 1,024 samples

    def model_flags(self, model: str) -> list[str]:
        return ["serve", model]

    def server_flags(self, section: EngineSection, context: int) -> list[str]:
        flags = [
            "--generation-config=vllm",
            f"--max-model-len={context}",
            f"--tensor-parallel-size={section.tensor_parallel}",
            f"--pipeline-parallel-size={section.pipeline_parallel}",
        ]
        return [*flags, "--enable-expert-parallel"] if section.expert_parallel else flags

    def draft_flags(self, draft: str, config: DraftConfig) -> list[str]:
        serving = config.serving()[self.key]
        speculation = {"method": serving.method, "model": draft, "num_speculative_tokens": config.depth}
        return ["--speculative-config", json.dumps(speculation | serving.options)]

    def capture_flags(self, section: EngineSection, spec: CaptureSpec) -> list[str]:
        layers = {"eagle_aux_hidden_state_layer_ids": [*spec.aux_layers, spec.target.layers]}
        capture = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
        plugin = {"kv_connector": "Connector", "kv_connector_module_path": PLUGIN, "kv_role": "kv_producer"}
        flags = ["--speculative-config", json.dumps(capture | {"draft_model_config": {"hf_config": layers}})]
        flags += ["--kv-transfer-config", json.dumps(plugin)]
        if section.pipeline_parallel > 1:
            flags += ["--no-async-scheduling", "--scheduler-cls", f"{PLUGIN}.DraftlessScheduler"]
        return flags

    def acceptance(self, replies: list[dict], before: str, after: str) -> Acceptance | None:
        change: Counter[int] = Counter()
        for sign, metrics in ((-1, before), (1, after)):
            for position, value in COUNTER.findall(metrics):
                change[int(position or ROUNDS)] += sign * int(float(value))
        rounds = change.pop(ROUNDS, 0)
        return Acceptance(rounds, [change[position] for position in sorted(change)]) if rounds > 0 else None
