# @package _global_
# Written by `python -m benchmarks.tables presets`: the best of 4 trials on the validation split.
defaults:
  - override /method: invcf
backbone:
  name: lightgcn
  layers: 2
train:
  max_epochs: 60
  patience: 8
method:
  lambda1: 1.0
  lambda2: 0.001
  rate: 0.02
  temperature: 0.2
