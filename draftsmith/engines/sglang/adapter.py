"""How SGLang is started, asked and read."""

import os
from collections import Counter
from collections.abc import Iterator

import numpy as np

from draftsmith.engines.adapter import GREEDY, Acceptance, Post, ServingEngine
from draftsmith.engines.sglang import targets
from draftsmith.models.config import DraftConfig, Serving
from draftsmith.prefixes import find_forest
from draftsmith.recipe.schema import EngineSection
from draftsmith.target.info import CaptureSpec
from draftsmith.transport.writer import Ticket

DEFAULT_HOOK = "EAGLE3"  # captures for a draft that SGLang does not serve
NEEDS_NO_HOOK = "NEXTN"  # it reads only the final state
DEFAULT_VARIABLES = {
    "SGLANG_HOST_IP": "127.0.0.1",  # otherwise it finds its address by way of a public DNS server
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # the context has spare positions, which are never run
}


class SGLang(ServingEngine):
    key = "sglang"
    name = "SGLang"
    checked_version = "1.0.1"
    min_capture_version = "0.5.23"  # the first with --enable-return-aux-hidden-states
    module = "sglang.launch_server"
    program = "python -m sglang.launch_server"
    counter_request = "return_spec_tokens_details"
    captures_in_a_pipeline = False

    def hands_over_states(self, architecture: str, method: str | None) -> bool | None:
        if architecture in targets.EVERY_HOOK or method == NEEDS_NO_HOOK:
            return True
        if architecture in targets.EAGLE3_HOOK:
            return method == "EAGLE3"
        if architecture in targets.DFLASH_HOOK:
            return method != "EAGLE3"
        if architecture in targets.DSPARK_HOOK:
            return method == "DSPARK"
        return False if architecture in targets.NO_HOOK else None

    def drafts_for(self, architecture: str) -> bool:
        return any(self.hands_over_states(architecture, method) for method in ("EAGLE3", "DSPARK"))

    def can_capture(self, architecture: str, method: str | None) -> bool:
        is_wrong = architecture in targets.DFLASH_ONE_LAYER_EARLY | targets.WITHOUT_RESIDUAL
        method = method or DEFAULT_HOOK
        is_wrong |= method == "EAGLE3" and architecture in targets.EAGLE3_WITH_ALL_STREAMS
        return not is_wrong and super().can_capture(architecture, method)

    def unsupported(self, config: DraftConfig, serving: Serving, architecture: str) -> Iterator[str]:
        if config.own_embedding and config.hidden_size == config.target_hidden_size:
            yield "an embedding other than the target's"
        if architecture in targets.WITHOUT_RESIDUAL:
            yield "a draft on this target, whose hidden states it takes without their residual"
        if serving.method == "EAGLE3" and architecture in targets.EAGLE3_WITH_ALL_STREAMS:
            yield f"{config.title} on this target, whose residual streams it hands over side by side"
        needs_layer_two = serving.method == "EAGLE3" and architecture in targets.EAGLE3_FROM_BOUNDARY_TWO
        if needs_layer_two and config.aux_layers[0] != 2:
            yield f"{config.title} on this target unless the first of draft.aux_layers is 2"
        if architecture in targets.DFLASH_ONE_LAYER_EARLY and not serving.shifts_layer_ids:
            yield f"{config.title} on this target, whose hidden states it takes one layer too early"

    def variables(self, for_capture: bool) -> dict[str, str]:
        return {name: os.environ.get(name, value) for name, value in DEFAULT_VARIABLES.items()}

    def lora_request_name(self, base: str, lora: str) -> str:
        return f"{base}:{lora}"  # given the name that it lists, it answers with the base

    def model_flags(self, model: str) -> list[str]:
        return ["--model-path", model]

    def server_flags(self, section: EngineSection, context: int) -> list[str]:
        flags = [
            f"--context-length={context}",
            f"--tp-size={section.tensor_parallel}",
            f"--pp-size={section.pipeline_parallel}",
        ]
        return [*flags, f"--ep-size={section.tensor_parallel}"] if section.expert_parallel else flags

    def draft_flags(self, draft: str, config: DraftConfig) -> list[str]:
        serving = config.serving()[self.key]
        options = {"draft-model-path": draft, "algorithm": serving.method, **serving.options}
        return [word for name, value in options.items() for word in (f"--speculative-{name}", str(value))]

    def capture_flags(self, section: EngineSection, spec: CaptureSpec) -> list[str]:
        serial = "--disable-overlap-schedule"  # the next batch could overwrite unread final states
        if not spec.aux_layers:
            return ["--enable-return-hidden-states", serial]
        return [
            # This only picks the model's capture hook: the one that will serve the draft.
            f"--speculative-algorithm={spec.serving_methods.get(self.key, DEFAULT_HOOK)}",
            "--enable-return-aux-hidden-states",
            "--return-aux-hidden-state-layer-ids",
            *(str(layer - 1) for layer in spec.aux_layers),
            serial,
        ]

    def capture(self, post: Post, documents: list[list[int]], ticket: Ticket) -> list[int]:
        sampling = GREEDY | {"max_new_tokens": 1, "custom_params": {"draftsmith": ticket}}
        # A batch finds only what earlier batches cached, so a branch is sent after its parent.
        forest = find_forest(list(map(np.array, documents)))
        depths = np.array([len(forest.pieces(i)) for i in range(len(documents))])
        tokens: dict[int, int] = {}
        for depth in np.unique(depths):
            wave = np.flatnonzero(depths == depth).tolist()
            body = {"input_ids": [documents[i] for i in wave], "sampling_params": sampling}
            replies = post("/generate", body | {"return_hidden_states": True})
            tokens |= {i: reply["output_ids"][0] for i, reply in zip(wave, replies, strict=True)}
        return [tokens[i] for i in range(len(documents))]

    def acceptance(self, replies: list[dict], before: str, after: str) -> Acceptance | None:
        """Not `spec_accept_length`, which counts the prefill's token and omits a cut round's tokens."""
        rounds: Counter[int] = Counter()  # by the number of draft tokens accepted
        drafted = 0
        for reply in replies:
            details = (reply.get("sglext") or {}).get("spec_tokens_details") or {}
            rounds.update(dict(enumerate(details.get("spec_correct_drafts_histogram", []))))
            drafted += details.get("spec_num_proposed_drafts", 0)
        if not (total := rounds.total()):
            return None
        depth = max(round(drafted / total), *rounds)
        reached = [sum(n for accepted, n in rounds.items() if accepted > at) for at in range(depth)]
        return Acceptance(total, reached)
