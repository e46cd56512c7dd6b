"""Layers that mix tokens by other means than attention, such as convolutions and scans."""
