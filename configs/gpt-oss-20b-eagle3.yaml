target: {model: openai/gpt-oss-20b}
draft: {algorithm: eagle3}
data:
  train: chats.jsonl
  regenerate: true
  template_options: {reasoning_effort: medium}  # as your server is called
output_dir: runs/gpt-oss-20b-eagle3
