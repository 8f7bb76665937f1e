"""What kernels are made of. LLVM and PTX stay in here."""
