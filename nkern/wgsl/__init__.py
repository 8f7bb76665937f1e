"""The WebGPU target: WGSL shaders, run through wgpu-py."""
