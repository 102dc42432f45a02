# One flat `train:` section: a batch ramp, two cycles, a moving average, skipping, and exports for transformers.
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
    use_projection_bias_in_attention: false
    use_ffn_bias_in_attention: false
    use_ffn_bias: false
    dropout_rate: 0.0
    attention_dropout_rate: 0.0

data: # English from Python's own documentation, so nothing is downloaded.
  class_path: lightning_wse.data.PydocDataModule
  init_args: {data_dir: runs/simple_train/data}

train:
  num_train_steps: 200
  train_batch_size: [{start: 0, value: 4}, {start: 50, value: 8}]
  train_seq_len: 64
  learning_rate: 3e-3
  warmup: 10
  cycle_length: 100
  rewarmup: 5
  ema_beta: 0.95
  skip_bad_steps: true
  steps_per_eval: 50
  max_eval_batches: 8
  steps_per_export: 100 # Checkpoints that are kept, each with a Hugging Face folder.

trainer: # Whatever else Lightning takes.
  default_root_dir: runs/simple_train
  devices: 1
