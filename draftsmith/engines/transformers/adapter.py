"""How the `transformers` engine is started. It only captures."""

import json

from draftsmith.engines.adapter import Address, Engine, python_of
from draftsmith.errors import UserError
from draftsmith.recipe.schema import EngineSection, TargetSection
from draftsmith.target.info import CaptureSpec
from draftsmith.target.merge import merged

SERVER_KEYS = {"tensor_parallel", "pipeline_parallel", "expert_parallel", "timeout"}


class Transformers(Engine):
    key = name = "transformers"

    def check_capture(self, section: EngineSection) -> None:
        if section.args:
            raise UserError("engine.args is for vLLM and SGLang. Remove it.")

    def capture_command(
        self, section: EngineSection, target: TargetSection, spec: CaptureSpec, longest: int, address: Address
    ) -> list[str]:
        command = [python_of(section)]
        ranks = section.tensor_parallel * section.pipeline_parallel
        if ranks > 1:
            command += ["-m", f"{__package__}.torchrun", f"--nproc-per-node={ranks}"]
        # Only what it needs: other users of the node can read a command line, and a recipe may hold secrets.
        settings = {
            "target": merged(target).model_dump(mode="json"),
            "engine": section.model_dump(include=SERVER_KEYS),
            "aux_layers": spec.aux_layers,
        }
        return [*command, "-m", f"{__package__}.server", json.dumps(settings), *map(str, address)]
