# Long rows on 8 simulated devices. Context parallelism gives each device half of a row, and FSDP
# shards the weights over both halves. Between the tensor-parallel layers, sequence parallelism
# halves the row again.
simulate: 8
mesh: {dp: 2, cp: 2, tp: 2}

strategies:
  - FSDP: [dp, cp]
  - ContextParallel: cp
  - TensorParallel:
      axis: tp
      column: [blocks.*.attn.q, blocks.*.attn.k, blocks.*.attn.v, blocks.*.mlp.gate, blocks.*.mlp.up]
      row: [blocks.*.attn.out, blocks.*.mlp.down]
      vocab: [embed, head]
      sequence: true

model:
  llama: {layers: 2, dim: 128, mlp_dim: 384, heads: 8, kv_heads: 4}
  remat: selective
  scan_layers: true

training:
  steps: 100
  batch_size: 2
  sequence_length: 512
  learning_rate: 2e-3
  warmup_steps: 20
  log_every: 20
