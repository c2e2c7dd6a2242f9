# Llama 3 8B on one node of 8 H100s. See its cost with: autoshard plan configs/llama3-8b-h100.yaml
# NVLink hides FSDP's traffic behind the arithmetic, so nothing else needs splitting.
hardware: {chip: h100, count: 8}
mesh: {dp: 8}

strategies:
  - FSDP: {axis: dp, gather_dtype: bfloat16}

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
  remat: selective
  scan_layers: true

training:
  steps: 1000
  batch_size: 8
  sequence_length: 8192
  learning_rate: 3e-4
  warmup_steps: 100
  weight_decay: 0.1
