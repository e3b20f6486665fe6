"""A LoRA merged into its base, once, as an ordinary checkpoint that every backend and engine loads."""

import hashlib
import json
import logging
import re
import shlex
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import FileLock
from huggingface_hub import constants
from safetensors import SafetensorError
from torch import Tensor, nn

from draftsmith.atomic import replacing
from draftsmith.errors import UserError
from draftsmith.host import format_size
from draftsmith.recipe.schema import TargetSection
from draftsmith.target.fingerprint import MERGE_RECORD, fingerprint_target
from draftsmith.target.info import find_decoder, load_tokenizer, model_loader, read_target
from draftsmith.target.loading import load_checkpoint
from draftsmith.target.lora import Adapter, find_adapter
from draftsmith.target.weight_files import WeightFiles

MERGES = Path("draftsmith", "merged-1")  # within Hugging Face's cache of assets
PEFT_PREFIX = "base_model.model."
# PEFT saves these beside a resized embedding or head, and never reads them.
SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)\.|head\.token_adapter\.trainable_tokens_delta")
SHARD_SIZE = "5GB"
# Engines read these, and saving a model does not write them. The adapter's win over the base's.
COPIED_FILES = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)

logger = logging.getLogger(__name__)


def merged(section: TargetSection) -> TargetSection:
    """The target as a whole model: itself, or for a LoRA the folder of the merge, written if need be."""
    if not (adapter := find_adapter(section)):
        return section
    folder = _cache_folder(adapter)
    if not folder.is_dir():
        logger.info("Merging the LoRA %s into %s.", section.model, adapter.base.model)
        try:
            with FileLock(folder.with_suffix(".lock")):  # one rank merges, and the others wait for it
                if not folder.is_dir():
                    write_merged(adapter, folder)
        except OSError as error:
            raise UserError(f"Cannot write in {folder.parent}. Set HF_ASSETS_CACHE.\n{error}") from None
    return section.model_copy(update={"model": str(folder), "base_model": None})


def merged_in_shell(adapter: Adapter, public_name: str | None = None) -> str:
    """A shell word for the merged folder, which merges if need be. `public_name` keeps out local paths."""
    if public_name:
        return f'"$(draftsmith merge {shlex.quote(public_name)})"'
    if (folder := _cache_folder(adapter)).is_dir():
        return shlex.quote(str(folder))
    words = ["draftsmith", "merge", adapter.section.model]
    if adapter.section.base_model:
        words += ["--base-model", adapter.section.base_model]
    if adapter.section.trust_remote_code:
        words.append("--trust-remote-code")
    return f'"$({shlex.join(words)})"'


def write_merged(adapter: Adapter, folder: Path) -> None:
    tokenizer = load_tokenizer(adapter.section)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|ensure_weight_tying)")  # handled here
        model = _merge(adapter)
    model.should_save_on_this_rank = lambda _: True  # transformers would leave it to rank 0
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder) as partial:
            model.save_pretrained(partial, max_shard_size=SHARD_SIZE)
            tokenizer.save_pretrained(partial)
            for files in (WeightFiles(adapter.base.model), adapter.files):
                for name in filter(files.has, COPIED_FILES):
                    shutil.copyfile(files.fetch(name), partial / name)
            for path in partial.glob("*.safetensors"):  # safetensors ignores the umask
                shutil.copymode(partial / "config.json", path)
            own = fingerprint_target(TargetSection(model=str(partial)))
            (partial / MERGE_RECORD).write_text(json.dumps({own: fingerprint_target(adapter.section)}))
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Cannot write the merged model, of {format_size(model.get_memory_footprint())}, to {folder}. "
            f"Make room there, or move the cache with HF_ASSETS_CACHE.\n{error}"
        ) from None
    logger.info("The merged model is in %s (%s).", folder, format_size(model.get_memory_footprint()))


def _cache_folder(adapter: Adapter) -> Path:
    """It changes with any of the files, even those that the fingerprint leaves out, such as the template."""
    states = [WeightFiles(adapter.base.model).state(), adapter.files.state()]
    digest = hashlib.sha256(json.dumps(states).encode()).hexdigest()[:16]
    return Path(constants.HF_ASSETS_CACHE, MERGES, digest).absolute()


def _merge(adapter: Adapter) -> Any:
    tensors = adapter.files.read_all()
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise UserError(f"{broken[0]} of '{adapter.section.model}' is not finite. Give another checkpoint.")
    info, model = read_target(adapter.section), _load_base(adapter)
    old_size = len(model.get_input_embeddings().weight)
    if info.vocab_size != old_size:
        model.resize_token_embeddings(info.vocab_size, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight[old_size:] = torch.nan  # shows below which of the new rows the adapter did not fill
    decoder = {part: name for name, part in model.named_modules()}[find_decoder(model, info)[0]]
    was_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    try:
        model = _apply(model, decoder, adapter.settings, tensors)
    except Exception as error:  # PEFT raises whatever a wrong setting or tensor leads to
        raise UserError(
            f"Cannot merge the adapter '{adapter.section.model}' into '{adapter.base.model}'. If it was "
            "trained on another model, give that as target.base_model. If it adds tokens, save it with "
            "save_embedding_layers=True.\n"
            f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
        ) from None
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if embedding.weight[old_size:].isnan().any() or head.weight[old_size:].isnan().any():
        raise UserError(
            f"The adapter '{adapter.section.model}' adds tokens, but lacks their rows of the embedding or "
            "head. Save it with both in modules_to_save, or with save_embedding_layers=True."
        )
    text = model.config.get_text_config(decoder=True)
    is_tied = was_tied and torch.equal(embedding.weight, head.weight)
    model.config.tie_word_embeddings = text.tie_word_embeddings = is_tied
    if is_tied:
        head.weight = embedding.weight
    return model


def _load_base(adapter: Adapter) -> Any:
    """In its stored dtype, and with any multimodal wrapper, so that engines see the same architecture."""
    loader, config = model_loader(adapter.base)
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        loader = transformers.AutoModelForImageTextToText
    is_quantised = False
    for part in (config, config.get_text_config(decoder=True)):
        if quantisation := getattr(part, "quantization_config", None):
            quantisation["dequantize"] = is_quantised = True
    model = load_checkpoint(adapter.base, read_target(adapter.base), loader, config, dtype="auto")
    if is_quantised:
        model._weight_conversions = None  # or transformers 5.17 tries to undo the dequantising as it saves
    return model


def _apply(model: Any, decoder: str, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    import peft  # takes a second, which other targets need not wait for

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # `megatron_config` would have PEFT import a module that the file names.
    ours = {"base_model_name_or_path": None, "task_type": None, "megatron_config": None}
    wrapped = peft.get_peft_model(model, peft.LoraConfig.from_peft_type(**settings | ours))
    # An adapter that was trained on the text half alone knows its decoder as `model`.
    is_text_only = "language_model" in decoder and not any("language_model" in name for name in tensors)
    if is_text_only:
        old, new = f"{PEFT_PREFIX}model.", f"{PEFT_PREFIX}{decoder}."
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    report = peft.set_peft_model_state_dict(wrapped, tensors)
    adapted = (f"{PEFT_PREFIX}{decoder}.", f"{PEFT_PREFIX}lm_head.") if is_text_only else PEFT_PREFIX
    if unused := [key for key in report.unexpected_keys if not SPARE_COPY.search(key)]:
        raise ValueError(f"The base has no place for {min(unused)}.")
    if missing := [key for key in report.missing_keys if ".lora_" in key and key.startswith(adapted)]:
        raise ValueError(f"The adapter lacks {min(missing).replace('.default', '')}.")
    if head.weight is embedding.weight:  # or each would get the other's update as well as its own
        head.weight = nn.Parameter(head.weight.clone())
    return wrapped.merge_and_unload()
