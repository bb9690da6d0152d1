# @package _global_
# Written by `python -m benchmarks.tables presets`: the best of 4 trials on the validation split.
defaults:
  - override /method: tide
backbone:
  name: mf
train:
  max_epochs: 60
  patience: 8
method:
  beta_rate: 0.265
  l2: 0.000949
  quality_rate: 0.923
  rate: 0.0143
