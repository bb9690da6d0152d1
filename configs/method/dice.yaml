# @package _global_
method:
  name: dice
search:
  method.rate: {low: 0.01, high: 0.3, log: true}
  method.l2: {low: 0.0001, high: 0.05, log: true}
  method.alpha: {low: 0.01, high: 1.0, log: true}
  method.beta: {low: 0.0001, high: 0.1, log: true}
