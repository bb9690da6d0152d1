# @package _global_
method:
  name: cd2an
search:
  method.rate: {low: 0.003, high: 0.1, log: true}
  method.temperature: {low: 0.07, high: 0.4, log: true}
  method.disentangling: {low: 0.001, high: 1.0, log: true}
  method.dense_rate: {low: 0.0003, high: 0.03, log: true}
