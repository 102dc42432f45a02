trainer:
  - trainer: &first
      init:
        model_dir: out
        seed: 1
        model:
          {name: gpt2, vocab_size: 128, hidden_size: 4, num_hidden_layers: 1, num_heads: 1, filter_size: 4,
           max_position_embeddings: 8}
        optimizer: {SGD: {lr: 0.1, momentum: 0.9}}
        loop: {num_steps: 2}
      fit:
        train_dataloader: {data_processor: GptHDF5MapDataProcessor, data_dir: data, batch_size: 1, shuffle: true}
  - trainer: *first
