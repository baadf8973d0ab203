# A physics-informed network for Poisson's equation: bookopt train poisson --allow-code
seed: 0
residuals:
  python: poisson.py:residuals
  points: poisson.py:points
  report: poisson.py:report
  inputs: 2
  weights: {pde: 1, boundary: 1000}
model:
  - rescaling: {scale: 2, offset: -1}
  - repeat: {times: 2, layers: [dense: {units: 20, activation: tanh}]}
train:
  - {optimizer: adam, epochs: 200}
  - {optimizer: ssbroyden, epochs: 5000}
