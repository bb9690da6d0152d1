# @package _global_
# Untried: these are the settings that TIDE's paper gives for all its sets. It gives no learning rates but a grid for Adam.
# Prepare Douban-Movie, with its times, using split=windows min_count=10.
defaults:
  - override /method: tide
method:
  tau: 1.0e+7
backbone:
  name: mf
train:
  batch_size: 2048  # 8,192 triples, at four negatives a row
