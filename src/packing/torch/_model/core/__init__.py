"""What every part of a packed model uses: its state, its packed row, and how it is patched."""
