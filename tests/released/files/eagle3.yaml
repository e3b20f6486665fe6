data:
  regenerate: true
  train: chats.jsonl
  validation_fraction: 0.25
draft:
  depth: 3
  vocab_size: 64
output_dir: eagle3
regenerate:
  max_new_tokens: 12
target:
  dtype: float32
  model: target
train:
  keep_checkpoints: 1
  log_every: 1
  max_steps: 8
  precision: fp32
  tokens_per_step: 160
