"""The search for the fewest bins, on items and on histograms."""
