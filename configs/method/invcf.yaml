# @package _global_
method:
  name: invcf
search:
  method.rate: {low: 0.003, high: 0.1, log: true}
  method.temperature: {low: 0.07, high: 0.4, log: true}
  method.lambda1: {low: 0.01, high: 3.0, log: true}
  method.lambda2: {low: 0.00001, high: 0.1, log: true}
