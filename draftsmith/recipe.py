"""The recipe: YAML and `key=value` overrides, read into typed sections."""

import difflib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from draftsmith.errors import UserError

Algorithm = Literal["eagle3", "dflash", "dflash2", "dspark"]
LossTerm = Literal["ce", "kl", "tv", "l1", "lk_log", "lk_hybrid"]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
Fraction = Annotated[float, Field(ge=0, le=1)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Sources = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


AnySection = TypeVar("AnySection", bound=Section)


class TargetSection(Section):
    model: Annotated[str, AfterValidator(os.path.expanduser)]
    """Hub id or folder of the model to speed up."""
    dtype: Dtype = "auto"
    """`auto` is the checkpoint's own, or float32 on a processor without 16-bit instructions."""
    trust_remote_code: bool = False
    """Run model and tokenizer code that ships with the checkpoint."""


class DraftSection(Section):
    """Unset keys come from `init_from`, else from the target and the algorithm."""

    algorithm: Algorithm | None = None
    """Unset: that of `init_from`, else `eagle3`."""
    init_from: str | None = None
    """Hub id or folder of a draft to start from."""
    aux_layers: list[PositiveInt] | None = Field(None, min_length=1)
    """Target states to read. Number b is the state entering layer b, counted from 0."""
    vocab_size: PositiveInt | None = None
    """Keep only this many of the most frequent tokens in the draft's head."""
    train_head: bool | None = None
    """Train the draft's own head, instead of using the target's."""
    depth: Annotated[int, Field(ge=1, le=64)] | None = None
    """Tokens drafted per round: Eagle3's unroll steps, or a block's predicting slots."""
    layers: PositiveInt | None = None
    """Decoder layers."""
    intermediate_size: PositiveInt | None = None
    """Width of the MLP."""
    heads: PositiveInt | None = None
    """Query heads."""
    kv_heads: PositiveInt | None = None
    """Key and value heads."""
    head_dim: PositiveInt | None = None
    """Width of a head."""
    sliding_window: PositiveInt | list[PositiveInt | None] | None = None
    """Attention window of every layer, or a list with one per layer (null for full attention)."""
    fc_norm: bool | None = None
    """Eagle3: normalise each target state before joining them."""
    norm_output: bool | None = None
    """Eagle3: carry the normalised state from step to step."""
    sample_from_anchor: bool | None = None
    """Block drafts: the anchor's slot predicts a token too."""
    mask_token_id: NonNegativeInt | None = None
    """Block drafts: the token whose embedding fills the empty slots."""
    markov_rank: PositiveInt | None = None
    """DSpark: rank of the Markov head."""
    markov_head_type: Literal["vanilla", "gated", "rnn"] | None = None
    """DSpark: kind of Markov head."""
    confidence_head: bool | None = None
    """DSpark: learn the chance that each drafted token is accepted."""


class DataSection(Section):
    train: Sources = Field(min_length=1)
    """One source or a list: a file, folder, glob or Hub id."""
    validation: Sources = []
    """Sources to validate on. Without any, chats are held out of `train`."""
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Share of chats to hold out. Unset: 2%, and at most 256 chats."""
    max_length: Annotated[int, Field(ge=8, le=1 << 20)] = 4096
    """Samples are cut to this many tokens."""
    max_rows: PositiveInt | None = None
    """Use at most this many rows, drawn from all sources."""
    chat_template: UserPath | None = None
    """A Jinja file to use in place of the tokenizer's template."""
    template_options: dict[str, Any] = {}
    """What your server passes to the template, such as `enable_thinking: false`."""
    regenerate: bool = False
    """Train on the target's own answers to these prompts, generating them first if need be."""
    cache_dir: UserPath | None = None
    """Where tokenised data is kept. Unset: `tokens/` in the run directory."""


class RegenerateSection(Section):
    output: UserPath | None = None
    """File for the regenerated chats. Unset: `regenerated.jsonl` in the run directory."""
    max_new_tokens: PositiveInt = 2048
    """Longest answer."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy. Use what your server uses."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the smallest set of tokens with this much probability."""
    top_k: PositiveInt | None = None
    """Sample from this many tokens at most."""
    batch_size: PositiveInt = 128
    """Most answers to generate at once, on each GPU or server."""
    urls: Sources = []
    """OpenAI-compatible servers that answer for the target, such as `http://127.0.0.1:8000/v1`."""
    served_model: str | None = None
    """The target's name on those servers. Unset: the one that they list."""


class EngineSection(Section):
    backend: Literal["local", "transformers", "vllm", "sglang", "cache"] = "local"
    """Where hidden states come from: the training process, an engine that streams them, or a cache."""
    python: UserPath | None = None
    """The interpreter of the environment that holds the engine. Unset: this one."""
    replicas: PositiveInt = 1
    """Engines to start on this node."""
    tensor_parallel: PositiveInt = 1
    """GPUs that share each layer of a replica."""
    pipeline_parallel: PositiveInt = 1
    """Stages that a replica's layers are split into."""
    expert_parallel: bool = False
    """Spread whole experts over the tensor-parallel GPUs."""
    gpus: list[NonNegativeInt] | None = None
    """The GPUs to start engines on. Unset: those that the trainers leave free."""
    args: str = ""
    """More flags for vLLM or SGLang, as typed in a shell."""
    urls: Sources = []
    """Running engines, as `draftsmith capture --serve` prints them. Unset: start our own."""
    master: Annotated[str, Field(pattern=r"^[^\s:/]+:\d{1,5}$")] | None = None
    """`host:port` of a running Mooncake master. Unset: start our own."""
    host: str | None = None
    """This node's address for the others. Unset: the one that reaches `master`, else loopback."""
    port: Annotated[int, Field(ge=1, le=65000)] = 8400
    """With `capture --serve`: the master's port. The replicas take the next ones."""
    protocol: Literal["auto", "rdma", "tcp"] = "auto"
    """`auto` is RDMA where there is a device."""
    rdma_devices: str = ""
    """Such as `mlx5_0,mlx5_1`. Unset: Mooncake chooses."""
    segment_gib: PositiveFloat | None = None
    """Host memory in which a trainer receives states. Unset: enough for its prefetch window."""
    timeout: PositiveFloat = 1800
    """Seconds that an engine may take to start, or to answer."""


class CacheSection(Section):
    dir: UserPath | None = None
    """Where `capture` writes and the `cache` backend reads. Unset: `features/` in the run directory."""
    fp8: bool = False
    """Store states as scaled 8-bit floats, in `capture` and in the two tiers below."""
    gpudirect: bool = False
    """Read the cache straight into GPU memory, with GPUDirect Storage."""
    memory_gib: NonNegativeFloat = 0
    """Online runs: host memory per node that keeps states for later epochs."""
    disk_gib: NonNegativeFloat = 0
    """Online runs: space in `dir`, per node, for what does not fit in memory."""


class LossSection(Section):
    """Unset keys come from the algorithm."""

    terms: dict[LossTerm, PositiveFloat] | None = Field(None, min_length=1)
    """Per-token losses and their weights, such as `{ce: 0.1, l1: 0.9}`."""
    weighting: Literal["decay", "dpace"] = "decay"
    """How the positions of a round are weighted."""
    decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """Each position weighs this much of the one before."""
    dpace_floor: Fraction = 0.5
    """D-PACE: the least that a position's survival factor can be."""
    extra_weight: NonNegativeFloat = 1.0
    """Weight of DSpark's confidence loss or DFlash2's selector loss."""


class TrainSection(Section):
    epochs: PositiveInt = 4
    """Passes over the data."""
    max_steps: NonNegativeInt | None = None
    """Train for exactly this many steps, in place of `epochs`."""
    tokens_per_step: PositiveInt | None = None
    """Tokens in an optimiser step, over all GPUs. Unset: 2,048 to 65,536, by the size of the data."""
    anchors: PositiveInt | None = None
    """Most draft rounds trained per sample and epoch. Unset: all for Eagle3, 512 for block drafts."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` applies to the layers' matrices, and leaves the rest to AdamW."""
    lr: NonNegativeFloat | None = None
    """Peak learning rate. Unset: by the draft's width, and a fifth of that for a warm start."""
    lr_decay: Literal["cosine", "linear", "wsd"] = "cosine"
    """`wsd` holds the peak, then falls linearly over the last fifth of the run."""
    warmup: Fraction = 0.04
    """Share of the steps spent warming up."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay on matrices."""
    clip: PositiveFloat = 1.0
    """Largest gradient norm."""
    seed: Annotated[int, Field(ge=0, lt=1 << 64)] = 0
    """Fixes the first weights, the order of samples and the anchors."""
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    """`auto` is bf16 with fp32 master weights, or fp32 on a processor without bf16 instructions.
    `fp8` is bf16 with FP8 products in the layers and the head."""
    pack_tokens: PositiveInt = 8192
    """Tokens that go through the target at once. A longer sample goes alone. Affects memory only.
    Unless given, it is lowered if a GPU needs that, as are the next two."""
    tile_rows: PositiveInt | None = None
    """Drafted positions that go through the layers at once. Affects memory and speed only."""
    chunk_rows: PositiveInt | None = None
    """Drafted positions that go through the head at once. Affects memory and speed only."""
    log_every: PositiveInt = 10
    """Steps between lines of `metrics.jsonl`."""
    validate_every: PositiveInt = 500
    """Steps between validations. One more runs at the end."""
    save_every: PositiveInt = 500
    """Steps between checkpoints."""
    keep_checkpoints: PositiveInt = 2
    """Older checkpoints are removed."""
    profile: bool = False
    """Write a trace of the run's third step to `trace.json`, for Perfetto."""
    trackers: list[Literal["wandb", "tensorboard"]] = []
    """Where metrics go besides `metrics.jsonl`."""


class ParallelSection(Section):
    """The ranks form a mesh of data x ring x Ulysses. The last two share each pack between them."""

    ulysses: PositiveInt = 1
    """Ranks that trade rows for heads around attention. Keep them on one node."""
    ring: PositiveInt = 1
    """Ranks that each hold part of the context, and pass queries round a ring."""
    shards: PositiveInt | None = None
    """Ranks that share one copy of the optimiser's state: 1 replicates it. Unset: all of them."""


class Recipe(Section):
    target: TargetSection
    draft: DraftSection = DraftSection()
    data: DataSection
    regenerate: RegenerateSection = RegenerateSection()
    engine: EngineSection = EngineSection()
    cache: CacheSection = CacheSection()
    loss: LossSection = LossSection()
    train: TrainSection = TrainSection()
    parallel: ParallelSection = ParallelSection()
    output_dir: UserPath
    """The run directory. The same command with the same directory resumes."""

    @property
    def regenerated_file(self) -> Path:
        return self.regenerate.output or self.output_dir / "regenerated.jsonl"

    @property
    def feature_dir(self) -> Path:
        return self.cache.dir or self.output_dir / "features"


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, where YAML would keep the last and drop a whole section unseen."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen: list[Any] = []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"'{key.value}' appears twice; merge the two", problem_mark=key.start_mark
                )
            seen.append(key.value)
        return super().construct_mapping(node, deep)


def load_recipe(path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read a YAML recipe, then apply overrides such as `train.lr=1e-4`."""
    try:
        with Path(path).open("rb") as file:
            tree = yaml.load(file, _StrictLoader)
    except OSError as error:
        raise UserError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} is not a recipe: it needs the keys target, data and output_dir.")
    tree = {key: value for key, value in tree.items() if value is not None}
    for override in overrides:
        _apply(tree, override)
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        problems = "".join(f"\n  {_explain(problem)}" for problem in error.errors())
        raise UserError(f"{path}:{problems}") from None


def section_from_options(section: type[AnySection], **options: Any) -> AnySection:
    """From command-line options, where None means not given."""
    try:
        return section(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        option = str(problem["loc"][0]).replace("_", "-")
        raise UserError(f"--{option}: {problem['msg']}, not {problem['input']!r}.") from None


def parse_mapping(name: str, text: str) -> dict[str, Any]:
    value = _parse_value(name, text)
    if not isinstance(value, dict):
        raise UserError(f"{name} must be a mapping such as '{{enable_thinking: false}}', not {text!r}.")
    return value


def _parse_value(name: str, text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        raise UserError(f"The value of {name} is not valid YAML: {text}") from None


def _apply(tree: dict, override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"'{override}' is not an override. Write it as key=value, such as train.lr=1e-4.")
    *parents, leaf = key.split(".")
    for parent in parents:
        if tree.get(parent) is None:
            tree[parent] = {}
        tree = tree[parent]
        if not isinstance(tree, dict):
            raise UserError(f"Cannot set {key}: '{parent}' is a value, not a section.")
    # Scalars stay text until the schema types them, so `output_dir=007` keeps its name.
    is_structured = text.startswith(("[", "{")) or text == "null" or "template_options" in parents
    tree[leaf] = _parse_value(key, text) if is_structured else text


def recipe_keys(section: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key with its pydantic field."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from recipe_keys(field.annotation, f"{prefix}{name}.")


def _explain(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    if problem["type"] == "missing":
        return f"{key} is required."
    if problem["type"] == "extra_forbidden":
        known = [name for name, _ in recipe_keys()]
        misplaced = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
        nearest = difflib.get_close_matches(key, misplaced or known, n=1, cutoff=0)[0]
        return f"{key} is not a known key. Did you mean {nearest}?"
    if problem["type"] == "model_type":
        example = next(name for name, _ in recipe_keys() if name.startswith(f"{key}."))
        return f"{key} is a section with keys such as {example}, not the value {problem['input']!r}."
    message = f"{key}: {problem['msg']}, not {problem['input']!r}."
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].split("'")[1::2]
        for nearest in difflib.get_close_matches(str(problem["input"]).lower(), choices, n=1):
            message += f" Did you mean {nearest}?"
    return message
