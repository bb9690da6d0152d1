# @package _global_
# Written by `python -m benchmarks.tables presets`: the best of 16 trials on the validation split.
defaults:
  - override /method: invcf
backbone:
  name: mf
train:
  max_epochs: 60
  patience: 8
method:
  lambda1: 0.154
  lambda2: 0.0449
  rate: 0.00956
  temperature: 0.206
