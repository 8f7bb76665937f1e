"""What every layer uses: dtypes, strides, devices, the kernel cache and the process."""
