"""The models and the text that `train_lm.py` uses."""
