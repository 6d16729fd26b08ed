"""Hugging Face and big_vision checkpoints, in and out."""
