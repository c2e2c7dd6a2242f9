# A mixture of experts on 8 simulated devices. Each device along ep has two of a layer's eight
# experts, and tokens travel to them. FSDP shards all weights further.
simulate: 8
mesh: {dp: 2, ep: 4}

strategies:
  - FSDP: [dp, ep]
  - ExpertParallel: {axis: ep, experts: blocks.*.mlp.experts}

model:
  llama: {layers: 2, dim: 128, mlp_dim: 128, heads: 8, kv_heads: 4, experts: 8, experts_per_token: 2}

training:
  steps: 100
  batch_size: 8
  sequence_length: 128
  learning_rate: 2e-3
  warmup_steps: 20
  log_every: 20
