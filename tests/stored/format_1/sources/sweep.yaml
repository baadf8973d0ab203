task: classification
data: {dataset: iris}
model: [dense: 4, relu]
train: {epochs: 2}
sweep: {learning_rate: [0.01, 0.1]}
