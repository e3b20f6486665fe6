data:
  train: chats.jsonl
  validation: overlapping.jsonl
  validation_fraction: 0.25
draft:
  algorithm: dflash
  aux_layers:
  - 1
  depth: 3
  layers: 1
output_dir: overlapping
target:
  dtype: float32
  model: target
train:
  keep_checkpoints: 1
  log_every: 1
  max_steps: 8
  precision: fp32
  tokens_per_step: 160
