seed: 0
dtype: float64
residuals:
  python: FIXTURES/sources/sine.py:residuals
  inputs: 1
  outputs: 1
  weights: {}
  points: FIXTURES/sources/sine.py:points
model:
- dense:
    units: 3
    use_bias: true
    kernel_initializer: glorot_uniform
    bias_initializer: zeros
    trainable: true
- tanh:
    activation: tanh
    trainable: true
initialize: []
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
  batch_size: full
  resample_every: 2
  shuffle: true
  freeze: []
  log_curvature: false
- optimizer:
    bfgs:
      c1: 0.0001
      c2: 0.9
  epochs: 4
  batch_size: full
  shuffle: true
  freeze: []
  log_curvature: false
checkpoint_every: 0.0
tensorboard: false
