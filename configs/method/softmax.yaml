# @package _global_
method:
  name: softmax
search:
  method.rate: {low: 0.003, high: 0.1, log: true}
  method.temperature: {low: 0.07, high: 0.4, log: true}
