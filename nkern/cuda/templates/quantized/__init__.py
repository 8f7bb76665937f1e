"""Products of 16-bit rows and a quantised weight, on the tensor cores."""
