seed: 0
task: classification
dtype: float64
data:
  arrays: FIXTURES/sources/blobs.npz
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
- tanh:
    activation: tanh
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
    nesterov:
      learning_rate: 0.05
      momentum: 0.9
      use_ema: false
      ema_momentum: 0.99
  epochs: 2
  batch_size: 16
  shuffle: true
  freeze: []
  log_curvature: false
- optimizer:
    lbfgs:
      history_size: 4
      c1: 0.0001
      c2: 0.9
  epochs: 4
  batch_size: full
  shuffle: true
  freeze: []
  log_curvature: false
  early_stopping:
    patience: 20
    mode: auto
    min_delta: 0.0
checkpoint_every: 0.0
tensorboard: false
