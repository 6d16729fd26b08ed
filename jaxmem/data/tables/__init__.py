"""Sources whose rows name image files: CSV, TSV, JSON Lines and annotation files."""
