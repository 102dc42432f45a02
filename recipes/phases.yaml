# Four phases in one run: short samples, longer ones, the output layer alone, and a test.
seed_everything: 1

model:
  class_path: lightning_wse.models.LanguageModel
  init_args:
    vocab_size: 256 # One token for each byte.
    hidden_size: 128
    num_hidden_layers: 2
    num_heads: 4
    filter_size: 352
    max_position_embeddings: 256
    position_embedding_type: rotary
    rotary_dim: 32
    norm_type: rmsnorm
    nonlinearity: swiglu
    share_embedding_weights: false
    dropout_rate: 0.0
    attention_dropout_rate: 0.0
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 3e-3
        betas: [0.9, 0.95]
        weight_decay: 0.1

data: # English from Python's own documentation, so nothing is downloaded.
  class_path: lightning_wse.data.PydocDataModule
  init_args:
    data_dir: runs/phases/data
    batch_size: 4
    max_sequence_length: 256

trainer:
  strategy:
    class_path: lightning_wse.WSEStrategy
    init_args:
      memoryx: disk
  devices: 1
  check_val_every_n_epoch: null
  val_check_interval: 50
  limit_val_batches: 8
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_model_summary: false
  default_root_dir: runs/phases # Holds the record of the run, the logs and each phase's final checkpoint.
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args:
      save_dir: runs
      name: phases
      default_hp_metric: false

# Each phase overrides the settings above, and starts from the weights that the one before it left.
phases:
  - name: short
    data:
      init_args: {batch_size: 16, max_sequence_length: 64}
    trainer: {max_steps: 200}

  - name: long # AdamW's moments carry over, under a new rate and a new schedule.
    model:
      init_args:
        optimizer:
          init_args: {lr: 2e-3}
        lr_scheduler:
          class_path: torch.optim.lr_scheduler.CosineAnnealingLR
          init_args: {T_max: 100}
    trainer: {max_steps: 100}

  - name: head # Another optimizer, so its state starts afresh.
    freeze: [model.embedding_layer.*, model.transformer_decoder.*]
    model:
      init_args:
        optimizer:
          class_path: torch.optim.SGD
          init_args: {lr: 0.001, momentum: 0.9}
    trainer: {max_steps: 50}

  - name: test
    command: test
