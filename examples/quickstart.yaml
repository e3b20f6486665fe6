# Small enough for two CPU cores. The prompts are model-written; test-prompts.jsonl has other tasks.
# Run from this folder:
#
#     draftsmith train quickstart.yaml
#     draftsmith eval quickstart.yaml --prompts test-prompts.jsonl --max-new-tokens 64

target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
draft: {algorithm: eagle3, depth: 3, vocab_size: 2048}
data: {train: prompts.jsonl, regenerate: true}
regenerate: {max_new_tokens: 64}
train: {epochs: 3, tokens_per_step: 1024}
output_dir: runs/quickstart
