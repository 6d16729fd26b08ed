"""TFDS data sets, read without TensorFlow, and the one that needs no download."""
