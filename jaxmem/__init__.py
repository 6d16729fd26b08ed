"""Vision training in JAX with flat, known memory and exact results.

`docs/api.md` lists the public names. Everything else is private and may change.
"""
