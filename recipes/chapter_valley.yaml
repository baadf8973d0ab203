# Momentum in an ill-conditioned valley (sections 8.2.1 and 8.3.2):
# bookopt sweep chapter_valley --allow-code
task: regression
data: {python: chapter.py:valley}
dtype: float64
train: {epochs: 200, batch_size: full}
sweep:
  train.optimizer: [sgd, momentum, nesterov]
  learning_rate: [0.01, 0.03, 0.1, 0.3, 1]
  seed: [0, 1, 2]
