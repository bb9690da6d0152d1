method:
  rate: 0.05
search:
  method.window: {choices: [1, 5, 20]}
