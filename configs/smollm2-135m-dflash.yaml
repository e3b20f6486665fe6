# Sized for a CPU.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
draft: {algorithm: dflash, depth: 3, layers: 2, aux_layers: [2, 15, 27]}
data: {train: chats.jsonl, regenerate: true}
regenerate: {max_new_tokens: 256}
train: {max_steps: 300, tokens_per_step: 2048, anchors: 96}
output_dir: runs/smollm2-135m-dflash
