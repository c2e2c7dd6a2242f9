# Fine-tunes SmolLM2-135M on Python's built-in help text; set `data: {text: FILE}` for your own.
# Needs the `hf` extra, and downloads 270 MB once.
simulate: 6
mesh: {dp: 2, tp: 3}  # The model has 9 query heads and 3 key-value heads.

strategies:
  - DataParallel: dp
  - TensorParallel:
      axis: tp
      column: [blocks.*.attn.q, blocks.*.attn.k, blocks.*.attn.v, blocks.*.mlp.gate, blocks.*.mlp.up]
      row: [blocks.*.attn.out, blocks.*.mlp.down]
      vocab: [embed]  # The output head is tied to it.

model:
  pretrained: HuggingFaceTB/SmolLM2-135M

training:
  steps: 20
  batch_size: 4
  sequence_length: 128
  learning_rate: 2e-4
  warmup_steps: 2
  log_every: 1
