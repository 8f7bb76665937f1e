"""Measurements of nkern: `peers` compares it with torch, and `suite` tracks it from commit to commit with asv."""
