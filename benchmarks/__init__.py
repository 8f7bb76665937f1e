"""`peers`, `rwkv` and `training` race other libraries. `suite` and `history` follow nkern from commit to commit."""
