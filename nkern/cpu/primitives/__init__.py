"""What kernels are made of. LLVM stays in here."""
