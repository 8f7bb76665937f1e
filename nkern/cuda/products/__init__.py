"""Matrix products: three templates that share their decoders and their epilogue, and the choice among them."""
