"""Turns PyTorch models into TensorRT engines."""
