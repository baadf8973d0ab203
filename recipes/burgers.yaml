# A physics-informed network for the viscous Burgers equation: bookopt train burgers --allow-code
seed: 0
residuals:
  python: burgers.py:residuals
  points: burgers.py:points
  report: burgers.py:report
  inputs: 2
  weights: {pde: 1, initial: 1, boundary: 1}
model:
  - repeat: {times: 4, layers: [dense: {units: 20, activation: tanh}]}
train:
  - {optimizer: adam, epochs: 200}
  - {optimizer: ssbroyden, epochs: 9500, resample_every: 1000}
