# Configs that between them use every released key. Recorded releases depend on them: add only.
defaults:
  mesh: {x: 1}
  model: {llama: {}}
  checkpoint: {directory: runs}

strategies:
  mesh: {x: 2, y: -1}
  simulate: 4
  lowering: jit
  strict: true
  strategies:
    - DataParallel: {axis: [x, y]}
    - FSDP:
        axis: x
        stage: 3
        units: [blocks.*]
        reshard_after_forward: false
        fuse: true
        prefetch: 2
        gather_dtype: bfloat16
        reduce_dtype: float32
    - TensorParallel: {axis: y, column: up, row: [down], vocab: embed, sequence: true}
    - ContextParallel: {axis: y, dim: 2}
    - ExpertParallel: {axis: x, experts: experts}
    - Place: {placements: {up: [null, y]}, outputs: {head: {y: Shard(1)}}}
    - Microbatch: {count: 2, coupling: local}
    - Pipeline:
        axis: x
        split: {blocks.0: END, blocks.2: BEGINNING, blocks.3: BEGINNING}
        microbatches: 4
        chunks: 2
        schedule: interleaved
        coupling: local
    - Auto: {memory_limit: 70GB, hardware: h100}
  model:
    factory: my_models:Transformer
    arguments: {width: 256}

trainer:
  mesh: {x: 4}
  hardware:
    chip: h100
    count: 4
    memory: 96GB
    flops: 900 TFLOP/s
    memory_bandwidth: 3 TB/s
    link_bandwidth: 400 GB/s
    network_bandwidth: 40 GB/s
    node_size: 4
    torus_dims: 2
    latency: 0.00001
    kernel_seconds: 0.000002
    efficiency: 0.5
    cores: 4
    platform: gpu
  model:
    llama:
      layers: 3
      dim: 64
      mlp_dim: 96
      heads: 4
      kv_heads: 2
      head_dim: 8
      vocab_size: 300
      tie_embeddings: true
      norm_eps: 0.001
      rope_theta: 500
      rope_scaling:
        factor: 8
        low_freq_factor: 1
        high_freq_factor: 4
        original_max_position_embeddings: 64
    compute_dtype: bfloat16
    remat: selective
    scan_layers: true
    attention: cudnn
  data: {text: corpus.txt, tokenizer: bytes}
  training:
    steps: 5
    batch_size: 4
    sequence_length: 8
    learning_rate: 0.01
    warmup_steps: 2
    weight_decay: 0.1
    clip_norm: null
    seed: 7
    log_every: 2
  checkpoint: {directory: runs, every: 2, keep: 1}

pretrained:
  mesh: {x: 1}
  strategies: [DataParallel: x, Auto]
  model: {pretrained: my-llama}
