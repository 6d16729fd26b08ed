"""Compares training runs by what their workdirs hold, and changes nothing in them.

`history` reads a run, and `costs` finds its memory and speed. `tables`, `verdict` and `page` show
several runs side by side.
"""

REPORT_TITLE = "Comparison of runs"
"""The title of the page, by which a file is known to be one that may be replaced."""
