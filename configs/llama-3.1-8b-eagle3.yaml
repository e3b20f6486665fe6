target: {model: meta-llama/Llama-3.1-8B-Instruct}
draft: {algorithm: eagle3}
data: {train: chats.jsonl, regenerate: true}
output_dir: runs/llama-3.1-8b-eagle3
