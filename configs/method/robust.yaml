# @package _global_
method:
  name: robust
train:
  patience: 0
select:
  shift: mean
  users: 2000
search:
  method.rate: {low: 0.01, high: 0.1, log: true}
  method.temperature: {low: 0.07, high: 0.4, log: true}
