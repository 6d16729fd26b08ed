"""Sources that are folders of images, with captions, classes or masks."""
