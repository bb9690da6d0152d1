# @package _global_
method:
  name: macr
search:
  method.rate: {low: 0.01, high: 0.3, log: true}
  method.l2: {low: 0.0001, high: 0.05, log: true}
  method.c: {low: 0.0, high: 4.0, log: false}
  method.alpha: {low: 0.001, high: 1.0, log: true}
