# Llama 3 8B on four nodes of H100s, with the strategies left to autoshard.
#   autoshard plan configs/auto.yaml             shows what Auto makes of this mesh
#   autoshard plan configs/auto.yaml --search    tries the other meshes too
hardware: {chip: h100, count: 32}
mesh: {nodes: 4, gpus: 8}

strategies:
  - Auto: {memory_limit: 70GB}

model:
  llama:
    layers: 32
    dim: 4096
    mlp_dim: 14336
    heads: 32
    kv_heads: 8
    vocab_size: 128256
    rope_theta: 500000
  compute_dtype: bfloat16
  remat: full
  scan_layers: true

training:
  steps: 1000
  batch_size: 64
  sequence_length: 8192
  learning_rate: 3e-4
  warmup_steps: 100
  weight_decay: 0.1
