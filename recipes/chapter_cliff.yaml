# Clipping at a cliff (section 8.2.4): bookopt sweep chapter_cliff --allow-code
task: regression
data: {python: chapter.py:cliffs}
model: [dense: 16, relu]
train:
  optimizer: {momentum: {learning_rate: 0.01}}
  batch_size: 8
  epochs: 15
sweep:
  train.optimizer.momentum.global_clipnorm: [null, 0.1]
  seed: [0, 1, 2, 3]
