"""Plots, paired tests and the HTML page."""
