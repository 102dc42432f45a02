# Pretrains a small model, with its validation loss and a downstream task every 50 steps.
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
    dropout_rate: 0.0
    attention_dropout_rate: 0.0
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 3e-3}}

data:
  class_path: lightning_wse.data.PydocDataModule
  init_args: {data_dir: runs/downstream/data, batch_size: 8}

trainer:
  strategy: {class_path: lightning_wse.WSEStrategy, init_args: {memoryx: disk}}
  devices: 1
  max_steps: 200
  check_val_every_n_epoch: null
  val_check_interval: 50
  limit_val_batches: 8
  gradient_clip_val: 1.0
  default_root_dir: runs/downstream
  callbacks:
    - class_path: lightning_wse.callbacks.EleutherEvalHarness
      init_args:
        # This one needs no download. A larger model would list, say, hellaswag,piqa,lambada_openai.
        eeh_args: {tasks: python_spelling}
        tokenizer: bytes
        name_scope: tasks
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: tasks/python_spelling/acc, mode: max}
