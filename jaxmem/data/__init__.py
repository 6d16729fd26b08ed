"""Input: sources of raw examples, the `pp` string, and the loader that batches them."""
