"""Flax Linen modules. They take plain arguments and know no config."""
