"""The table of engines. A new engine needs an entry here, and its key in the recipe's `engine.backend`."""

from draftsmith.engines.adapter import Engine, Runtime, ServingEngine
from draftsmith.engines.llama_cpp import LlamaCpp
from draftsmith.engines.sglang.adapter import SGLang
from draftsmith.engines.transformers.adapter import Transformers
from draftsmith.engines.vllm.adapter import Vllm

ENGINES: dict[str, Engine] = {engine.key: engine for engine in (Transformers(), Vllm(), SGLang())}
SERVING_ENGINES = {key: engine for key, engine in ENGINES.items() if isinstance(engine, ServingEngine)}
ENGINE_NAMES = {key: engine.name for key, engine in SERVING_ENGINES.items()}
# Draftsmith never starts the others. It only prints their commands.
RUNTIMES: dict[str, Runtime] = {runtime.key: runtime for runtime in (*SERVING_ENGINES.values(), LlamaCpp())}
RUNTIME_NAMES = {key: runtime.name for key, runtime in RUNTIMES.items()}
