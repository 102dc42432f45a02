# Instruction-tunes SmolLM2 on the conversations in chat.jsonl, and exports it for transformers.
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
      init_args:
        <<: &chat
          source: chat.jsonl
          tokenizer: *name
          read_hook: chat # For {"prompt": ..., "completion": ...}, write prompt_completion_chat.
          max_sequence_length: 256 # A longer conversation is skipped, and counted.
          use_vsl: true # Short conversations share a sample, and do not see each other.
          preprocessing: {processing: {shuffle: true, use_ftfy: false}}
          batch_size: 2
        data_subset: 0.0-0.9
        shuffle: true
    val:
      class_path: lightning_wse.data.RawDatasetProcessor
      init_args: {<<: *chat, data_subset: 0.9-1.0, drop_last: false}

trainer:
  strategy:
    class_path: lightning_wse.WSEStrategy
    init_args: {memoryx: disk}
  devices: 1
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 1
  default_root_dir: runs/finetune
  callbacks:
    - class_path: lightning_wse.callbacks.ExportToHuggingFace
      init_args: {path: runs/finetune/model}
