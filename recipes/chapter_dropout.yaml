# Dropout against none (Srivastava et al., 2014), on so few rows that the network overfits:
# bookopt sweep chapter_dropout
task: classification
data: {dataset: digits, validation: 0.85}
model: &plain [dense: 256, relu, dense: 256, relu]
train: {optimizer: adam, batch_size: 54, epochs: 200}
sweep:
  model:
    - *plain
    - - dropout: {keep_prob: 0.8}
      - repeat: {times: 2, layers: [dense: 256, relu, dropout: {keep_prob: 0.5}]}
  seed: [0, 1, 2, 3]
