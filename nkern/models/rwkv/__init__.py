"""RWKV 4 to 7: their tensors, layers and recurrent state."""
