target: {model: Qwen/Qwen3-8B}
draft: {algorithm: dflash}
data:
  train: chats.jsonl
  regenerate: true
  template_options: {enable_thinking: false}  # as your server is called
output_dir: runs/qwen3-8b-dflash
