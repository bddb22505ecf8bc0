"""Every operator on a virtual GPU: CUDA's rules, and how its result is computed."""
