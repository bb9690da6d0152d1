# @package _global_
method:
  name: popular
