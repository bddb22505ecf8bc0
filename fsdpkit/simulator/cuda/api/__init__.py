"""What Python sees of CUDA: `device=`, tensors' methods, `torch.cuda`, streams and generators."""
