# You fine-tuned Qwen3-8B, and the draft that was published for the original now guesses worse. This tunes that draft to
# your model. Put your model's folder or Hub id in place of my-qwen3-8b, and use your own prompts. Then, from this folder:
#
#     draftsmith train fine-tuned.yaml
#     draftsmith bench fine-tuned.yaml --prompts test-prompts.jsonl --engine vllm
#
# runs/fine-tuned/report.html then shows acceptance before and after, and whether serving got faster.
# If your server passes options to the chat template, set them in data.template_options.

target: {model: my-qwen3-8b}
draft: {init_from: z-lab/Qwen3-8B-DFlash-b16}   # its algorithm and shape are kept
data: {train: prompts.jsonl, regenerate: true}  # the draft learns your model's own answers
train: {epochs: 2}
output_dir: runs/fine-tuned
