"""Models in the style of Llama, and their published checkpoints, for finetune_lora.py."""
