# @package _global_
# Untried on the paper's data: these are the settings of InvCF's Table 8. Its learning rate is for Adam, so it is left out.
defaults:
  - override /method: invcf
method:
  alpha: 1.0
  lambda1: 1.0
  lambda2: 1.0e-8
  temperature: 0.09
  negatives: 128
backbone:
  name: mf
train:
  batch_size: 1024
