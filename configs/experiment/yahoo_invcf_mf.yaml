# @package _global_
defaults:
  - override /method: invcf
