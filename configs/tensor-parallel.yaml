# A small byte-level Llama with data and tensor parallelism, on 8 simulated devices.
simulate: 8
mesh: {dp: 2, tp: 4}

strategies:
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
