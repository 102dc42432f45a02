# A small Llama-style model learns English from Python's own documentation, with its state on disk.
seed_everything: 1

model:
  class_path: lightning_wse.models.LanguageModel
  init_args:
    vocab_size: 256 # One token for each byte.
    hidden_size: 256
    num_hidden_layers: 2
    num_heads: 4
    filter_size: 704
    max_position_embeddings: 128
    position_embedding_type: rotary
    rotary_dim: 64
    attention_module: multiquery_attention
    extra_attention_params:
      num_kv_groups: 2
    norm_type: rmsnorm
    nonlinearity: swiglu
    share_embedding_weights: false
    use_projection_bias_in_attention: false
    use_ffn_bias_in_attention: false
    use_ffn_bias: false
    dropout_rate: 0.0
    attention_dropout_rate: 0.0
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 0.0015
        betas: [0.9, 0.95]
        weight_decay: 0.1
    lr_scheduler: # Advances with every optimizer step.
      class_path: torch.optim.lr_scheduler.LinearLR
      init_args:
        start_factor: 1.0
        end_factor: 0.1
        total_iters: 150

data:
  class_path: lightning_wse.data.PydocDataModule
  init_args:
    data_dir: runs/quickstart/data
    batch_size: 8
    max_sequence_length: 128

trainer:
  strategy:
    class_path: lightning_wse.WSEStrategy
    init_args:
      memoryx: disk
      device_budget: 16MiB # Less than the 24.5 MiB of state, so that even this small model streams.
  devices: 1
  max_epochs: 5
  limit_train_batches: 30 # Each epoch carries on in the text from where the last one stopped.
  limit_val_batches: 8
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_wse.callbacks.EleutherEvalHarness # A task that needs no download. Chance is 0.25.
      init_args: {eeh_args: {tasks: python_spelling}, tokenizer: bytes, every_n_vals: 5}
  default_root_dir: runs/quickstart
  logger: # Each run gets a folder of its own: runs/quickstart/version_0, version_1, ...
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args:
      save_dir: runs
      name: quickstart
      default_hp_metric: false
