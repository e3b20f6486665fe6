"""LoRA adapters with random weights, saved by PEFT."""

import json
import warnings

import peft
import torch
from transformers import AutoModelForCausalLM


@torch.no_grad()
def save_adapter(folder, base, seed=0, vocab_size=None, loader=AutoModelForCausalLM, spread=0.1, **settings):
    """Returns the model as it was in training, with the adapter beside the base's weights."""
    torch.manual_seed(seed)
    model = loader.from_pretrained(base, dtype=torch.float32).float()  # MXFP4 may become bf16 regardless
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    with warnings.catch_warnings(action="ignore"):
        model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
        for weight in model.parameters():
            if weight.requires_grad:
                weight += spread * torch.randn_like(weight)
        model.save_pretrained(folder)
    return model


def edit_adapter(folder, **keys):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))
