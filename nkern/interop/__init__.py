"""Other libraries' autograd and tracing."""
