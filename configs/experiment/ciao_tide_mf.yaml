# @package _global_
# Written by `python -m benchmarks.tables presets`: the best of 16 trials on the validation split.
defaults:
  - override /method: tide
backbone:
  name: mf
train:
  max_epochs: 60
  patience: 8
method:
  beta_rate: 0.102
  l2: 0.00268
  quality_rate: 0.458
  rate: 0.037
