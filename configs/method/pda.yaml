# @package _global_
method:
  name: pda
search:
  method.rate: {low: 0.01, high: 0.3, log: true}
  method.l2: {low: 0.0001, high: 0.05, log: true}
  method.gamma: {low: 0.02, high: 0.5, log: true}
  method.trend: {low: 0.0, high: 0.5, log: false}
