# @package _global_
# Written by `python -m benchmarks.tables presets`: the best of 4 trials on the validation split.
defaults:
  - override /method: invcf
backbone:
  name: mf
train:
  max_epochs: 60
  patience: 8
method:
  lambda1: 0.249
  lambda2: 2.01e-05
  rate: 0.0942
  temperature: 0.317
