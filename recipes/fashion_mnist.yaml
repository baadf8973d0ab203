# Zalando Research's Fashion-MNIST, from Debian's package dataset-fashion-mnist.
# Elsewhere, download it: bookopt train fashion_mnist data.dataset=fashion_mnist
seed: 0
task: classification
data: {idx: /usr/share/datasets/fashion-mnist, validation: 0.05}
model:
  - dense: {units: 256, use_bias: false}
  - batch_norm
  - relu
  - dropout: {keep_prob: 0.8}
  - dense: {units: 128, use_bias: false}
  - batch_norm
  - relu
  - dropout: {keep_prob: 0.8}
train:
  optimizer:
    adam:
      learning_rate:
        linear_decay: {initial_learning_rate: 4e-3, decay_steps: 4560}
  batch_size: 250
  epochs: 20
