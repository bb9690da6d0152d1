# @package _global_
method:
  name: tide
search:
  method.rate: {low: 0.01, high: 0.3, log: true}
  method.l2: {low: 0.0001, high: 0.05, log: true}
  method.quality_rate: {low: 0.03, high: 1.0, log: true}
  method.beta_rate: {low: 0.003, high: 0.3, log: true}
