# @package _global_
method:
  name: sdro
search:
  method.rate: {low: 0.003, high: 0.1, log: true}
  method.temperature: {low: 0.07, high: 0.4, log: true}
  method.step_size: {low: 0.001, high: 0.1, log: true}
