# The "MLP 256-128-100" of Fashion-MNIST's own benchmark table. See fashion_mnist for the data.
seed: 0
task: classification
data: {idx: /usr/share/datasets/fashion-mnist, validation: 0.2, scale: false}
model:
  - rescaling: 0.00392156862745098
  - dense: {units: 256, activation: tanh, kernel_initializer: he_normal}
  - dropout: {keep_prob: 0.6}
  - dense: {units: 128, activation: tanh, kernel_initializer: he_normal}
  - dropout: {keep_prob: 0.6}
  - dense: {units: 100, activation: tanh, kernel_initializer: he_normal}
  - dropout: {keep_prob: 0.6}
train:
  optimizer: {nesterov: {learning_rate: 0.01, momentum: 0.975}}
  batch_size: 64
  epochs: 100
