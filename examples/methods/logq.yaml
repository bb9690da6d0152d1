method:
  rate: 0.03
search:
  method.rate: {low: 0.003, high: 0.1, log: true}
  method.correction: {choices: [0.0, 0.5, 1.0]}
