"""The primitives: random draws, the seen mask, conformity, softmax, Adagrad and the scan."""
