"""Convert a target and its drafts with llama.cpp's converter, and decode with its server, through xllamacpp.

llama_cpp_decode.py SOURCE TARGET FOLDER. FOLDER/jobs.json has prompts, a length, and each draft's folder,
type and depth. For each draft that converts and loads, it writes the server's replies to FOLDER/NAME.json.
"""

import json
import multiprocessing
import sys
from pathlib import Path

import xllamacpp as xlc


def convert(*arguments):
    sys.argv = ["convert_hf_to_gguf.py", *map(str, arguments), "--outtype=f32"]
    convert_hf_to_gguf.main()


def decode(target, folder, name, draft, jobs):
    flags = ["--mtp"] if draft["type"] == "draft-mtp" else ["--target-model-dir", target]
    convert(draft["folder"], *flags, "--outfile", folder / f"{name}.gguf")
    params = xlc.CommonParams()
    params.hostnames, params.offline, params.n_ctx, params.n_parallel = ["127.0.0.1"], True, 512, 1
    params.model.path = str(folder / "target.gguf")
    params.flash_attn_type = xlc.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
    kind = f"COMMON_SPECULATIVE_TYPE_{draft['type'].upper().replace('-', '_')}"
    params.speculative.types = [getattr(xlc.common_speculative_type, kind)]
    params.speculative.draft.mparams.path = str(folder / f"{name}.gguf")
    params.speculative.draft.n_max = draft["depth"]
    for model in (params, params.speculative.draft):
        model.cache_type_k = model.cache_type_v = xlc.ggml_type.GGML_TYPE_F32
        model.cpuparams.n_threads = model.cpuparams_batch.n_threads = 1
    server = xlc.Server(params)
    request = {"n_predict": jobs["length"], "temperature": 0, "cache_prompt": False}
    replies = [server.handle_completions(request | {"prompt": prompt}) for prompt in jobs["prompts"]]
    (folder / f"{name}.json").write_text(json.dumps(replies))


def spawn(function, *arguments):
    """llama.cpp aborts the process on some drafts, and its converter keeps its flags in its classes."""
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join()


if __name__ == "__main__":
    source, target, folder = map(Path, sys.argv[1:])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    import convert_hf_to_gguf
    from conversion.base import TextModel
    from conversion.qwen import Qwen3_5TextModel

    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # it knows published tokenizers by their hashes
    Qwen3_5TextModel._SHARED_INPUT_MERGES = ()  # the binding is too old for tensors that are joined so
    jobs = json.loads((folder / "jobs.json").read_text())
    has_head = any(draft["type"] == "draft-mtp" for draft in jobs["drafts"].values())
    spawn(convert, target, *["--no-mtp"] * has_head, "--outfile", folder / "target.gguf")
    for name, draft in jobs["drafts"].items():
        spawn(decode, target, folder, name, draft, jobs)
