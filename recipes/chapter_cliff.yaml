# Clipping at a cliff (section 8.2.4): bookopt sweep chapter_cliff --allow-code
task: regression
data: {python: chapter.py:cliffs}
train:
  optimizer: {sgd: {learning_rate: 0.03}}
  batch_size: 8
  epochs: 20
sweep:
  train.optimizer.sgd.global_clipnorm: [null, 0.3]
  seed: [0, 1, 2, 3]
