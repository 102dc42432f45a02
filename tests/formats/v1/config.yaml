# lightning.pytorch==2.6.6
seed_everything: 1
trainer:
  accelerator: cpu
  strategy:
    class_path: lightning_wse.WSEStrategy
    init_args:
      memoryx: disk
      memoryx_dir: null
      device_budget: null
      transfer: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 2
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: out
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_wse.models.LanguageModel
  init_args:
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 0.001
        betas:
        - 0.9
        - 0.999
        eps: 1.0e-08
        weight_decay: 0.01
        amsgrad: false
        maximize: false
        foreach: null
        capturable: false
        differentiable: false
        fused: null
    lr_scheduler: null
    vocab_size: 128
    hidden_size: 4
    num_hidden_layers: 1
    num_heads: 1
    filter_size: 4
    max_position_embeddings: 8
    position_embedding_type: learned
    rotary_dim: null
    rope_theta: 10000.0
    share_embedding_weights: true
    use_bias_in_output: false
    embedding_layer_norm: false
    embeddings_scale: 1.0
    dropout_rate: 0.0
    embedding_dropout_rate: null
    attention_dropout_rate: 0.0
    norm_type: layernorm
    layer_norm_epsilon: 1.0e-05
    nonlinearity: gelu
    use_projection_bias_in_attention: true
    use_ffn_bias_in_attention: true
    use_ffn_bias: true
    attention_module: aiayn_attention
    extra_attention_params: null
    attention_inner_dim: null
    attention_type: scaled_dot_product
    loss_scaling: num_tokens
    loss_weight: 1.0
    initializer_range: 0.02
    embedding_initializer: null
    initializer: null
    output_layer_initializer: null
    ffn_initializer: null
    ffn_output_layer_initializer: null
data:
  class_path: lightning_wse.data.HDF5DataModule
  init_args:
    train:
      class_path: lightning_wse.data.GptHDF5MapDataProcessor
      init_args:
        data_dir: data
        batch_size: 1
        max_sequence_length: null
        shuffle: true
        shuffle_seed: 0
        drop_last: true
        num_workers: 0
        prefetch_factor: 10
        persistent_workers: true
    val: null
    test: null
    predict: null
ckpt_path: null
weights_only: null
optimizer: null
lr_scheduler: null
