"""Between image files and arrays: decoding, masks and resizing."""
