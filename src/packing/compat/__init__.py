"""Drop-ins for the packing functions of RL frameworks: one module a framework."""
