# What `autoshard train` runs when it is given no config: a small byte-level Llama learns
# Python's built-in help text on 8 simulated devices, with pipeline, data and tensor parallelism.
simulate: 8
mesh: {pp: 2, dp: 2, tp: 2}

strategies:
  - Pipeline: {axis: pp, split: blocks, microbatches: 2}
  - DataParallel: dp
  - TensorParallel:
      axis: tp
      column: [blocks.*.attn.q, blocks.*.attn.k, blocks.*.attn.v, blocks.*.mlp.gate, blocks.*.mlp.up]
      row: [blocks.*.attn.out, blocks.*.mlp.down]
      vocab: [embed, head]

model:
  llama: {layers: 2, dim: 128, mlp_dim: 384, heads: 8, kv_heads: 4}

training:
  steps: 200
  batch_size: 16
  sequence_length: 64
  learning_rate: 2e-3
  warmup_steps: 20
  log_every: 20
