"""Predicts how long a compiled program takes on a card."""
