# @package _global_
# Untried on the paper's data: these are the settings of InvCF's Table 8. Its learning rate is for Adam, so it is left out.
defaults:
  - override /method: invcf
method:
  alpha: 0.1
  lambda1: 1.0e-6
  lambda2: 0.0
  temperature: 0.03
  in_batch: true
backbone:
  name: lightgcn
  layers: 2
train:
  batch_size: 1024
  group_size: 1024  # in-batch negatives come from the group
