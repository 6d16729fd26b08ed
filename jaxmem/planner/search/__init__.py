"""Chooses what to plan: sweeps, the fastest settings that fit, and the largest batch."""
