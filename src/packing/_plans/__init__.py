"""The results, and the one schema under which they are stored."""
