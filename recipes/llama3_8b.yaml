# Llama 3 8B in two phases, as a Model Zoo file. Try `plan` on it: a run needs your tokens and 120 GiB of MemoryX.
trainer:
  # Batches of 80 sequences of 8192 tokens.
  - trainer:
      init: &init
        backend:
          backend_type: CSX
          cluster_config:
            num_csx: 16
        model_dir: ./runs/llama3_8b
        seed: 1
        model:
          name: llama
          vocab_size: 128256
          hidden_size: 4096
          num_hidden_layers: 32
          max_position_embeddings: 8192
          share_embedding_weights: false
          use_bias_in_output: false
          dropout_rate: 0.0
          norm_type: rmsnorm
          layer_norm_epsilon: 1e-05
          # Attention
          num_heads: 32
          attention_module: multiquery_attention
          extra_attention_params:
            num_kv_groups: 8
          position_embedding_type: rotary
          rotary_dim: 128
          rope_theta: 500000.0
          use_projection_bias_in_attention: false
          use_ffn_bias_in_attention: false
          # Feed-forward
          filter_size: 14336
          nonlinearity: swiglu
          use_ffn_bias: false
        optimizer:
          AdamW:
            betas: [0.9, 0.95]
            weight_decay: 0.1
        schedulers:
          - SequentialLR:
              schedulers:
                - LinearLR: {initial_learning_rate: 0.0, end_learning_rate: 3e-04, total_iters: 500}
                - CosineDecayLR: {initial_learning_rate: 3e-04, end_learning_rate: 3e-05, total_iters: 9500}
        precision:
          fp16_type: bfloat16
          max_gradient_norm: 1.0
        loop:
          num_steps: 10000
          eval_frequency: 1000
          eval_steps: 20
        checkpoint:
          steps: 1000
        logging:
          log_steps: 10
      fit:
        train_dataloader: &train
          data_processor: GptHDF5MapDataProcessor
          data_dir: ./data/llama3_8192/train
          batch_size: 80
          shuffle: true
        val_dataloader: &val
          data_processor: GptHDF5MapDataProcessor
          data_dir: ./data/llama3_8192/val
          batch_size: 80

  # Then batches of 40 sequences of 512 tokens, at a constant rate. The weights and Adam's moments stay in MemoryX.
  - trainer:
      init:
        <<: *init
        schedulers:
          - ConstantLR: {learning_rate: 1e-05}
        loop:
          num_steps: 2000
          eval_frequency: 1000
          eval_steps: 20
        callbacks:
          - LoadCheckpointStates:
              load_checkpoint_states: "model,grad_scaler,optimizer,global_step"
      fit:
        train_dataloader:
          <<: *train
          data_dir: ./data/llama3_512/train
          max_sequence_length: 512
          batch_size: 40
        val_dataloader:
          <<: *val
          data_dir: ./data/llama3_512/val
          batch_size: 40
