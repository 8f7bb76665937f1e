"""nkern's own array, and the adapters that read other libraries' arrays in place."""
