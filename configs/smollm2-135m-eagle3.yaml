# Sized for a CPU.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
draft: {algorithm: eagle3, depth: 3, vocab_size: 8192}
data: {train: chats.jsonl, regenerate: true}
regenerate: {max_new_tokens: 256}
train: {max_steps: 300, tokens_per_step: 2048}
output_dir: runs/smollm2-135m-eagle3
