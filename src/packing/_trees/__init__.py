"""`PrefixTree`, and the row in which its samples share their tokens."""
