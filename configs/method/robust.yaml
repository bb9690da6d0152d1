# @package _global_
method:
  name: robust
select:
  shift: mean
  dial: true
search:
  method.rate: {low: 0.003, high: 0.1, log: true}
  method.temperature: {low: 0.07, high: 0.4, log: true}
  method.negative_power: {low: 0.0, high: 1.0}
