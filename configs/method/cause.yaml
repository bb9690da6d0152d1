# @package _global_
method:
  name: cause
search:
  method.rate: {low: 0.01, high: 0.3, log: true}
  method.l2: {low: 0.0001, high: 0.05, log: true}
  method.gap_weight: {low: 0.001, high: 0.5, log: true}
