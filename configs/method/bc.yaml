# @package _global_
method:
  name: bc
search:
  method.rate: {low: 0.003, high: 0.1, log: true}
  method.temperature: {low: 0.07, high: 0.4, log: true}
  method.popularity_temperature: {low: 0.05, high: 0.4, log: true}
