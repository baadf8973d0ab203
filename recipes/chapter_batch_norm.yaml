# Batch norm on 20 sigmoid layers (section 8.7.1): bookopt sweep chapter_batch_norm
# And to see why the plain network fails: bookopt diagnose chapter_batch_norm
task: classification
data: {dataset: digits}
model: &plain
  - repeat: {times: 20, layers: [dense: 64, sigmoid]}
train: {optimizer: adam, batch_size: 64, epochs: 30}
sweep:
  model:
    - *plain
    - [repeat: {times: 20, layers: [dense: 64, batch_norm, sigmoid]}]
  learning_rate: [3e-4, 1e-3, 3e-3]
  seed: [0, 1, 2]
