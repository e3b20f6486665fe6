# Written by Draftsmith, with every default filled in. This line marks the folder as a run: keep it.
target:
  model: target
  dtype: float32
  trust_remote_code: false
draft:
  algorithm: dflash
  init_from: null
  aux_layers:
  - 1
  vocab_size: 272
  train_head: false
  depth: 3
  layers: 1
  intermediate_size: 16
  heads: 2
  kv_heads: 1
  head_dim: 8
  sliding_window: null
  fc_norm: null
  norm_output: null
  sample_from_anchor: false
  mask_token_id: 258
  markov_rank: null
  markov_head_type: null
  confidence_head: null
data:
  train:
  - chats.jsonl
  validation:
  - overlapping.jsonl
  validation_fraction: 0.25
  max_length: 4096
  max_rows: null
  chat_template: null
  template_options: {}
  regenerate: false
  cache_dir: null
regenerate:
  output: null
  max_new_tokens: 2048
  temperature: 0.0
  top_p: 1.0
  top_k: null
  batch_size: 128
  urls: []
  served_model: null
engine:
  backend: local
  python: null
  replicas: 1
  tensor_parallel: 1
  pipeline_parallel: 1
  expert_parallel: false
  gpus: null
  args: ''
  urls: []
  master: null
  host: null
  port: 8400
  protocol: auto
  rdma_devices: ''
  segment_gib: null
  timeout: 1800.0
cache:
  dir: null
  fp8: false
  gpudirect: false
  memory_gib: 0.0
  disk_gib: 0.0
loss:
  terms:
    kl: 1.0
  weighting: dpace
  decay: 0.8668778997501816
  dpace_floor: 0.5
  extra_weight: 1.0
train:
  epochs: 4
  max_steps: 8
  tokens_per_step: 160
  anchors: 512
  ramp: 0.0
  optimizer: muon
  lr: 0.004757
  lr_decay: linear
  warmup: 0.04
  weight_decay: 0.1
  clip: 1.0
  seed: 0
  precision: fp32
  attention: flex
  pack_tokens: 8192
  tile_rows: null
  chunk_rows: null
  log_every: 1
  validate_every: 500
  save_every: 500
  keep_checkpoints: 1
  profile: false
  trackers: []
parallel:
  ulysses: 1
  ring: 1
  shards: null
output_dir: overlapping
