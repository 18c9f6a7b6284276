"""What the training scripts share: text, chat data, checkpoints and several processes."""
