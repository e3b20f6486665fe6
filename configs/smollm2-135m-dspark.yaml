# Adds DSpark's heads to the draft of smollm2-135m-dflash.yaml.
target: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
draft: {algorithm: dspark, init_from: runs/smollm2-135m-dflash/draft, markov_rank: 64}
data: {train: chats.jsonl, regenerate: true}
regenerate: {max_new_tokens: 256}
loss: {terms: {kl: 1}}
train: {max_steps: 40, tokens_per_step: 2048, anchors: 96, seed: 1}
output_dir: runs/smollm2-135m-dspark
