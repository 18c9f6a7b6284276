"""Recognises a softmax however it is spelled, for the attention and loss patterns."""
