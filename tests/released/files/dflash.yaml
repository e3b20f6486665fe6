data:
  max_rows: 4
  train: chats.jsonl
  validation_fraction: 0.25
draft:
  algorithm: dflash
  aux_layers:
  - 1
  depth: 3
  layers: 1
engine:
  backend: cache
output_dir: dflash
target:
  dtype: float32
  model: target
train:
  keep_checkpoints: 1
  log_every: 1
  max_steps: 8
  precision: fp32
  tokens_per_step: 160
