# Every optimizer on one small network, with all the rows in each step so that the second-order
# methods can take part: bookopt sweep chapter_optimizers
task: classification
data: {dataset: breast_cancer, validation: 0.3}
dtype: float64
model:
  - dense: {units: 4, activation: tanh, kernel_regularizer: {l2: 1e-3}}
train: {epochs: 100, batch_size: full}
sweep:
  train.optimizer:
    [sgd, momentum, averaged_momentum, nesterov, adagrad, rmsprop, rmsprop_nesterov, adam, adamax,
     nadam, newton, newton_cg, conjugate_gradient, bfgs, ssbfgs, ssbroyden, lbfgs,
     levenberg_marquardt]
  learning_rate: [1e-3, 1e-2, 0.1, 1, 10]
  seed: [0, 1, 2]
