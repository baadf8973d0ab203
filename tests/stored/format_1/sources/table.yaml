task: regression
data: {table: houses.csv, target: price}
model: [dense: 4, batch_norm, relu, dropout: {keep_prob: 0.9}]
train: {epochs: 4, batch_size: 16, optimizer: {adam: {learning_rate: 0.02}}}
checkpoint_every: 0
