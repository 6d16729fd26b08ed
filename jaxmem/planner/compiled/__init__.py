"""Compiles a program, and reads from the result its memory, instructions and collectives."""
