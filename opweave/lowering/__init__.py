"""From fused `ow` IR to machine code: linalg kernels, the host plan, and the CPU back end."""
