method:
  negatives: 4
search:
  method.rate: {low: 0.01, high: 0.3, log: true}
  method.margin: {choices: [0.5, 1.0, 2.0]}
