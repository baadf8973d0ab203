# Each day's highest temperature in Seattle, from the date and the rest of the day's weather.
# It trains on 2012 to 2014 and validates on 2015.
# Data (public domain): NOAA, as prepared for vega_datasets.
seed: 0
task: regression
data: {table: seattle_weather.csv, target: temp_max, order_by: date, validation: 0.25}
model:
  - dense: {units: 64, activation: relu}
  - dropout: {keep_prob: 0.8}
train:
  optimizer: {adam: {learning_rate: 3e-3}}
  epochs: 100
  early_stopping: {patience: 20}
