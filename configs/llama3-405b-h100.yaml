# Llama 3.1 405B on 128 nodes of 8 H100s, with 16M tokens in a step.
# Tensor parallelism stays inside a node. Only activations between stages, and once a step the
# gradients and the updated weights, cross the network. The 126 layers don't divide among 16
# stages, so they aren't scanned, and the cuts go where they balance the stages' work.
hardware: {chip: h100, count: 1024}
mesh: {pp: 16, dp: 8, tp: 8}

strategies:
  - Pipeline: {axis: pp, microbatches: 256, schedule: 1f1b}
  - FSDP: {axis: dp, stage: 1}
  - TensorParallel:
      axis: tp
      column: [blocks.*.attn.q, blocks.*.attn.k, blocks.*.attn.v, blocks.*.mlp.gate, blocks.*.mlp.up]
      row: [blocks.*.attn.out, blocks.*.mlp.down]
      vocab: [embed, head]
      sequence: true

model:
  llama:
    layers: 126
    dim: 16384
    mlp_dim: 53248
    heads: 128
    kv_heads: 8
    vocab_size: 128256
    rope_theta: 500000
    rope_scaling:
      factor: 8
      low_freq_factor: 1
      high_freq_factor: 4
      original_max_position_embeddings: 8192
  compute_dtype: bfloat16
  remat: full

training:
  steps: 1000
  batch_size: 2048
  sequence_length: 8192
  learning_rate: 8e-5
  warmup_steps: 100
  weight_decay: 0.1
