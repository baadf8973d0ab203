# scikit-learn's bundled 8x8 handwritten digits. Needs no download.
seed: 0
task: classification
data: {dataset: digits, validation: 0.2}
model:
  - dropout: {keep_prob: 0.9}
  - repeat:
      times: 2
      layers:
        - dense: {units: 128, use_bias: false}
        - batch_norm
        - relu
        - dropout: {keep_prob: 0.8}
train:
  optimizer:
    adam:
      learning_rate:
        linear_decay: {initial_learning_rate: 5e-3, decay_steps: 1300}
  batch_size: 64
  epochs: 60
