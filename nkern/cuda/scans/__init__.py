"""Work along sequences: token shifts, time mixes and sampling. Operands are addressed as in a product."""
