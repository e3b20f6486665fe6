"""Give MTP exports to SGLang's own argument parser, config parser and weight loader, on the CPU.

Runs in `.venv-sglang`: sglang_load_mtp.py FOLDER ..., where FOLDER/command.txt has a serve command.
It saves the head's parameters after loading as FOLDER/loaded.pt.
"""

import argparse
import multiprocessing
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from unittest.mock import MagicMock

import torch
from sglang_load import ServerArgs, load_model, start


def load(folder):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    options = parser.parse_args(shlex.split((folder / "command.txt").read_text())[3:])
    model = load_model(start(options.model_path, folder), options)
    torch.save({name: value.data for name, value in model.named_parameters()}, folder / "loaded.pt")


if __name__ == "__main__":
    torch.ops.sgl_kernel = MagicMock()  # Qwen3.5 looks its kernels up as it is imported
    import_module("sglang.srt.models.registry")  # once, since it imports every model
    for name in sys.argv[1:]:  # a process can start SGLang for only one target
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(load, Path(name)).result()
