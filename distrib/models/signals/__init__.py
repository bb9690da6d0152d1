"""The signals that the default method adds up, one file each, and the blend that weighs them."""
