"""Each op's mathematics."""
