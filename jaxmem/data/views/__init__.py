"""Sources that are made of other sources: a part of one, or several as one."""
