task: classification
data: {arrays: blobs.npz}
model: [dense: 4, tanh]
train:
  - {epochs: 2, batch_size: 16, optimizer: {nesterov: {learning_rate: 0.05}}}
  - {epochs: 4, optimizer: {lbfgs: {history_size: 4}}, early_stopping: {patience: 20}}
checkpoint_every: 0
