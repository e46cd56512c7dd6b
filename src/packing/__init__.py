from packing._errors import InfeasibleError, OversizeError, PackingError

__version__ = "0.1.0"
__all__ = ["InfeasibleError", "OversizeError", "PackingError"]
MAX_ITEMS = 1_000_000_000
MAX_LENGTH = 2**48
