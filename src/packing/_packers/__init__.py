"""The packers: options in, an item order and a placement rule, `Packing` out."""
