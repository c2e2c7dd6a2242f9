# ZeRO-3 on 8 simulated devices: each stores an eighth of the weights and of AdamW's state.
simulate: 8
mesh: {dp: 8}

strategies:
  - FSDP:
      axis: dp
      stage: 3
      units: blocks.*
      prefetch: 1

model:
  llama: {layers: 4, dim: 128, mlp_dim: 384, heads: 8, kv_heads: 4}

training:
  steps: 100
  batch_size: 16
  sequence_length: 64
  learning_rate: 2e-3
  warmup_steps: 20
  log_every: 20
