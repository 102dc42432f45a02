# Trains SmolLM2 on book.txt, and then doubles its context window by position interpolation.
seed_everything: 1

model:
  class_path: lightning_wse.models.PretrainedLanguageModel
  init_args:
    pretrained: &name HuggingFaceTB/SmolLM2-135M-Instruct
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 1e-4, weight_decay: 0.0}

data:
  class_path: lightning_wse.data.HDF5DataModule
  init_args:
    train:
      class_path: lightning_wse.data.RawDatasetProcessor
      init_args: {source: book.txt, tokenizer: *name, max_sequence_length: 512, batch_size: 1, shuffle: true}

trainer:
  strategy:
    class_path: lightning_wse.WSEStrategy
    init_args: {memoryx: disk}
  devices: 1
  limit_val_batches: 0
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  default_root_dir: runs/longer_context

phases:
  - name: adapt
    trainer: {max_steps: 5}

  - name: extend
    # Positions are halved, so that 16384 of them span what 8192 did. A later phase must repeat this line.
    model.overrides: {pos_scaling_factor: 2, max_position_embeddings: 16384}
    # This suits a few CPU cores. To train the far positions too, raise it to 16384.
    data.train.max_sequence_length: 1024
    trainer:
      max_steps: 15
      callbacks:
        - class_path: lightning_wse.callbacks.ExportToHuggingFace
          init_args: {path: runs/longer_context/model}
