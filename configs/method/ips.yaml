# @package _global_
method:
  name: ips
search:
  method.rate: {low: 0.01, high: 0.3, log: true}
  method.l2: {low: 0.0001, high: 0.05, log: true}
  method.cap: {low: 3.0, high: 300.0, log: true}
