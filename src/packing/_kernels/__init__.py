"""The compiled loops. They take checked arrays and know nothing of options or results."""
