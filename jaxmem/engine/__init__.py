"""One loop and one step for every trainer. It knows none by name, and imports no Flax."""
