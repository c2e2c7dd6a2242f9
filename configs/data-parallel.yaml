# A whole copy of a small Llama on each device, and an equal share of each batch.
# Remove `simulate` to use the machine's accelerators: -1 takes as many as there are.
simulate: 8
mesh: {dp: -1}

strategies:
  - DataParallel: dp

model:
  llama: {layers: 2, dim: 128, mlp_dim: 384, heads: 8, kv_heads: 4}

training:
  steps: 200
  batch_size: 16
  sequence_length: 64
  learning_rate: 2e-3
  warmup_steps: 20
  log_every: 20
