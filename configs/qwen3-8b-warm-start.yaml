# A published DFlash draft gains DSpark's heads and is tuned to your chats.
target: {model: Qwen/Qwen3-8B}
draft: {algorithm: dspark, init_from: z-lab/Qwen3-8B-DFlash-b16}
data:
  train: chats.jsonl
  regenerate: true
  template_options: {enable_thinking: false}  # as your server is called
train: {epochs: 2}
output_dir: runs/qwen3-8b-warm-start
