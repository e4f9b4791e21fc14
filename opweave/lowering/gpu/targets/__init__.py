"""What differs between CUDA and Vulkan: memory accesses, atomics and the final form."""
