seed: 0
task: classification
dtype: float32
data:
  dataset: iris
  split: random
  validation: 0.2
  test: 0.0
  scale: true
model:
- dense:
    units: 4
    use_bias: true
    kernel_initializer: glorot_uniform
    bias_initializer: zeros
    trainable: true
- relu:
    negative_slope: 0.0
    threshold: 0.0
    trainable: true
initialize: []
loss:
  sparse_categorical_crossentropy:
    from_logits: false
    reduction: sum_over_batch_size
    axis: -1
    label_smoothing: 0.0
    name: sparse_categorical_crossentropy
metrics: []
train:
- optimizer:
    adam:
      learning_rate: 0.1
      beta_1: 0.9
      beta_2: 0.999
      epsilon: 1.0e-08
      use_ema: false
      ema_momentum: 0.99
  epochs: 2
  batch_size: 32
  shuffle: true
  freeze: []
  log_curvature: false
tensorboard: false
threads: 2
