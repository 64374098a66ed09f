"""Saves and loads checkpoints, and opens exports and peft's LoRA folders."""
