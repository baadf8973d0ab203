# The digits on a TPU machine, which needs the `tpu` extra. This recipe has not been run on one.
# Try the device first: bookopt self-check --distribute tpu
extends: digits
distribute: tpu
dtype: mixed_bfloat16
train:
  batch_size: 128
  optimizer: {adam: {learning_rate: {linear_decay: {decay_steps: 720}}}}
