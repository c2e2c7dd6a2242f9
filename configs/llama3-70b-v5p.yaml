# Llama 3 70B on a slice of 256 TPU v5p chips, with 4M tokens in a step.
# FSDP spans two dimensions of the torus. Tensor parallelism takes the third, and leaves each chip
# a quarter of the attention scores and of the logits.
hardware: {chip: tpu-v5p, count: 256}
mesh: {dp: 64, tp: 4}

strategies:
  - FSDP: {axis: dp, gather_dtype: bfloat16}
  - TensorParallel:
      axis: tp
      column: [blocks.*.attn.q, blocks.*.attn.k, blocks.*.attn.v, blocks.*.mlp.gate, blocks.*.mlp.up]
      row: [blocks.*.attn.out, blocks.*.mlp.down]
      vocab: [embed, head]
      sequence: true
  - Microbatch: 8

model:
  llama:
    layers: 80
    dim: 8192
    mlp_dim: 28672
    heads: 64
    kv_heads: 8
    vocab_size: 128256
    rope_theta: 500000
  compute_dtype: bfloat16
  remat: selective
  scan_layers: true

training:
  steps: 1000
  batch_size: 512
  sequence_length: 8192
  learning_rate: 1.5e-4
  warmup_steps: 100
  weight_decay: 0.1
