"""The training set, and sampling from it."""
