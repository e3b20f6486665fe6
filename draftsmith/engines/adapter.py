"""What Draftsmith asks of an engine. Each engine's folder has an adapter, which `registry.py` lists."""

import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from draftsmith.errors import UserError
from draftsmith.models.config import DraftConfig, Serving
from draftsmith.recipe.schema import EngineSection, TargetSection
from draftsmith.target.info import CaptureSpec
from draftsmith.target.merge import merged
from draftsmith.transport.writer import Ticket

Address = tuple[str, int]
Post = Callable[[str, dict], Any]  # sends a body to one of the engine's paths, and parses the reply
GREEDY = {"temperature": 0, "repetition_penalty": 1}
SPARE_CAPTURE_POSITIONS = 8  # engines keep some of their context for the answer


@dataclass(frozen=True)
class Acceptance:
    rounds: int
    accepted: list[int]  # for each draft token's position, the rounds that were accepted that far

    @property
    def length(self) -> float:
        return 1 + sum(self.accepted) / self.rounds

    @property
    def per_position(self) -> list[float]:
        return [count / self.rounds for count in self.accepted]


class Engine(ABC):
    """A server that captures the target's hidden states."""

    key: str  # as in `engine.backend`, and the name of its package
    name: str
    min_capture_version: str | None = None
    norms_final_state = True
    always_splits_experts = False  # over the tensor-parallel ranks, even without `engine.expert_parallel`
    captures_in_a_pipeline = True

    def check_capture(self, section: EngineSection) -> None:
        """Refuse settings with which it cannot capture."""
        split_args(section.args)
        if section.pipeline_parallel > 1 and not self.captures_in_a_pipeline:
            raise UserError(
                f"{self.name} cannot capture with pipeline parallelism. Use engine.tensor_parallel, or "
                "another engine.backend."
            )

    def variables(self, for_capture: bool) -> dict[str, str]:
        """The environment variables to start it with."""
        return {}

    @abstractmethod
    def capture_command(
        self, section: EngineSection, target: TargetSection, spec: CaptureSpec, longest: int, address: Address
    ) -> list[str]: ...

    def capture(self, post: Post, documents: list[list[int]], ticket: Ticket) -> list[int]:
        """Have it run the documents, and return the next token of each."""
        body = GREEDY | {"prompt": documents, "max_tokens": 1, "return_token_ids": True}
        reply = post("/v1/completions", body | {"kv_transfer_params": {"draftsmith": ticket}})
        return [choice["token_ids"][0] for choice in reply["choices"]]


class Runtime(ABC):
    """A program that users serve drafts with."""

    key: str  # as in an algorithm's `serving`
    name: str
    checked_version: str  # the release whose source the adapter describes

    @abstractmethod
    def hands_over_states(self, architecture: str, method: str | None) -> bool | None:
        """Whether it gives this target's hidden states to a draft of that method. None if unknown."""

    def unsupported(self, config: DraftConfig, serving: Serving, architecture: str) -> Iterable[str]:
        """What it cannot serve, whatever the algorithm."""
        return []

    def requirement(self, version: str) -> str:
        """What to say above its command."""
        return f"This needs {self.name} {version} or later."

    @abstractmethod
    def serve_command(self, model: str, draft: str, config: DraftConfig, weights: str | None = None) -> str:
        """For users to run. `weights` is a shell word for where they are, if `model` is only its name."""


class ServingEngine(Engine, Runtime):
    """An engine that also generates answers, with a draft or without."""

    module: str  # starts it under `python -m`
    program: str  # what users type to start it
    counter_request: str | None = None  # the key by which a request asks for counts in its reply
    always_splits_experts = True

    @abstractmethod
    def drafts_for(self, architecture: str) -> bool:
        """Whether it is known to hand this target's hidden states to some kind of draft."""

    def can_capture(self, architecture: str, method: str | None) -> bool:
        return self.hands_over_states(architecture, method) is not False

    def lora_request_name(self, base: str, lora: str) -> str:
        """The `model` of a request for a LoRA that it serves unmerged."""
        return lora

    @abstractmethod
    def model_flags(self, model: str) -> list[str]: ...

    @abstractmethod
    def server_flags(self, section: EngineSection, context: int) -> list[str]: ...

    @abstractmethod
    def draft_flags(self, draft: str, config: DraftConfig) -> list[str]: ...

    @abstractmethod
    def capture_flags(self, section: EngineSection, spec: CaptureSpec) -> list[str]: ...

    @abstractmethod
    def acceptance(self, replies: list[dict], before: str, after: str) -> Acceptance | None:
        """From its additions to the replies, or its metrics around them. None if it counted no rounds."""

    def command(
        self,
        section: EngineSection,
        target: TargetSection,
        context: int,
        address: Address,
        flags: Sequence[str] = (),
    ) -> list[str]:
        command = [python_of(section), "-m", self.module, *self.model_flags(merged(target).model)]
        command += ["--dtype", target.dtype, *self.server_flags(section, context), *flags]
        if target.trust_remote_code:
            command.append("--trust-remote-code")
        # The address comes last, so that the user's flags cannot open the engine to the network.
        return [*command, *split_args(section.args), "--host", address[0], "--port", str(address[1])]

    def capture_command(
        self, section: EngineSection, target: TargetSection, spec: CaptureSpec, longest: int, address: Address
    ) -> list[str]:
        context = longest + SPARE_CAPTURE_POSITIONS
        return self.command(section, target, context, address, self.capture_flags(section, spec))

    def serve_command(self, model: str, draft: str, config: DraftConfig, weights: str | None = None) -> str:
        flags = ["--served-model-name", model] if weights else []
        flags += [*self.draft_flags(draft, config), "--host", "127.0.0.1"]
        return " ".join([self.program, *self.model_flags(weights or shlex.quote(model)), shlex.join(flags)])


def python_of(section: EngineSection) -> str:
    return str(section.python or sys.executable)


def split_args(args: str) -> list[str]:
    try:
        words = shlex.split(args)
    except ValueError as error:
        raise UserError(f"The engine's arguments are not valid shell text: {error}.") from None
    if any(word.startswith(("--api-key", "--api_key")) for word in words):
        raise UserError("Remove --api-key from the engine's arguments. Draftsmith sends its engines no key.")
    return words


def architectures(causal: str = "", multimodal: str = "", other: str = "") -> frozenset[str]:
    """Class names, separated by spaces. The first two kinds are given without their usual ending."""
    return frozenset(
        [f"{name}ForCausalLM" for name in causal.split()]
        + [f"{name}ForConditionalGeneration" for name in multimodal.split()]
        + other.split()
    )
