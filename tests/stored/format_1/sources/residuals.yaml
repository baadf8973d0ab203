residuals: {python: sine.py:residuals, points: sine.py:points, inputs: 1}
model: [dense: 3, tanh]
train:
  - {epochs: 4, optimizer: {adam: {learning_rate: 0.02}}, resample_every: 2}
  - {epochs: 4, optimizer: bfgs}
checkpoint_every: 0
