# Sparse-IFT: a dense model, and then one twice as wide and 75% sparse, whose blocks' linear layers take the same FLOPs.
seed_everything: 1

model:
  class_path: lightning_wse.models.LanguageModel
  init_args:
    vocab_size: 256 # One token for each byte.
    hidden_size: 128
    num_hidden_layers: 2
    num_heads: 4
    filter_size: 352
    max_position_embeddings: 128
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
    data_dir: runs/sparse_ift/data
    batch_size: 8
    max_sequence_length: 128

trainer:
  strategy:
    class_path: lightning_wse.WSEStrategy
    init_args:
      memoryx: auto
  devices: 1
  check_val_every_n_epoch: null
  val_check_interval: 50
  limit_val_batches: 8
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_model_summary: false
  default_root_dir: runs/sparse_ift # Holds the record of the run, the logs and each phase's final checkpoint.
  logger:
    class_path: lightning.pytorch.loggers.TensorBoardLogger
    init_args:
      save_dir: runs
      name: sparse_ift
      default_hp_metric: false

phases:
  - name: dense
    trainer: {max_steps: 200}

  - name: wide # For a sparsity s, each width grows by 1 / sqrt(1 - s). Attention and the output layer grow with it.
    carry: []
    model:
      init_args: {hidden_size: 256, filter_size: 704, rotary_dim: 64}
    trainer:
      max_steps: 200
      callbacks:
        - class_path: lightning_wse.callbacks.SparsityCallback
          init_args:
            sparsity: {sparsity: 0.75, init_method: random}
        - class_path: lightning_wse.callbacks.LogSparsity
