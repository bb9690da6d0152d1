# @package _global_
# For the leaderboards' train.txt, whose test set has the training set's popularity. Chosen on part of train.txt.
defaults:
  - override /method: robust
method:
  dim: 128
  temperature: 0.1
  neighbours: 768
train:
  epochs: 6
select:
  shift: none
