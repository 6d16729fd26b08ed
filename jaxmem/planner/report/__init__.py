"""Shows a plan's rows as text, plots and a page."""
