"""A Llama model, its checkpoints and its training data, for finetune_lora.py."""
