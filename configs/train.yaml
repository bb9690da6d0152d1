# Each option's type, default and help are in its dataclass. These groups hold what a method or a preset changes.
defaults:
  - _self_
  - method: robust
  - experiment: null
