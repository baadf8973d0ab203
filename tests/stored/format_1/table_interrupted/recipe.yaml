seed: 0
task: regression
dtype: float32
data:
  table: FIXTURES/sources/houses.csv
  target:
  - price
  ignore: []
  categorical: []
  skip_blank_targets: false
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
- batch_norm:
    axis: -1
    momentum: 0.9
    epsilon: 1.0e-05
    center: true
    scale: true
    beta_initializer: zeros
    gamma_initializer: ones
    trainable: true
- relu:
    negative_slope: 0.0
    threshold: 0.0
    trainable: true
- dropout:
    keep_prob: 0.9
    inverted: false
    trainable: true
initialize: []
loss:
  mse:
    reduction: sum_over_batch_size
    name: mse
metrics: []
train:
- optimizer:
    adam:
      learning_rate: 0.02
      beta_1: 0.9
      beta_2: 0.999
      epsilon: 1.0e-08
      use_ema: false
      ema_momentum: 0.99
  epochs: 4
  batch_size: 16
  shuffle: true
  freeze: []
  log_curvature: false
checkpoint_every: 0.0
tensorboard: false
