# @package _global_
method:
  name: gated
