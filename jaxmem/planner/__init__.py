"""Asks XLA's compilers what a step would cost, with or without the hardware."""
