"""What a trace says without a compile: its FLOPs exactly, its memory and time roughly."""
