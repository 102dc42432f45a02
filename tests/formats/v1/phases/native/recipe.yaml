seed_everything: 1
model:
  class_path: lightning_wse.models.LanguageModel
  init_args: {vocab_size: 128, hidden_size: 4, num_hidden_layers: 1, num_heads: 1, filter_size: 4,
              max_position_embeddings: 8}
data:
  class_path: lightning_wse.data.HDF5DataModule
  init_args:
    train:
      class_path: lightning_wse.data.GptHDF5MapDataProcessor
      init_args: {data_dir: data, batch_size: 1, shuffle: true}
trainer:
  {accelerator: cpu, max_steps: 2, default_root_dir: out, logger: false, enable_checkpointing: false,
   limit_val_batches: 0}
phases:
  - name: first
  - name: second
