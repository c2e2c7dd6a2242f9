# Mixtral 8x7B on 64 H100s. See its cost with: autoshard plan configs/mixtral-8x7b-h100.yaml
# Each GPU of a node has one of a layer's experts, so tokens travel over NVLink alone.
hardware: {chip: h100, count: 64}
mesh: {dp: 8, ep: 8}

strategies:
  - FSDP: {axis: [dp, ep], gather_dtype: bfloat16}
  - ExpertParallel: {axis: ep, experts: blocks.*.mlp.experts}

model:
  llama:
    layers: 32
    dim: 4096
    mlp_dim: 14336
    heads: 32
    kv_heads: 8
    experts: 8
    experts_per_token: 2
    vocab_size: 32000
    rope_theta: 1000000
  compute_dtype: bfloat16
  remat: full
  scan_layers: true

training:
  steps: 1000
  batch_size: 64
  sequence_length: 4096
  learning_rate: 3e-4
  warmup_steps: 100
  weight_decay: 0.1
