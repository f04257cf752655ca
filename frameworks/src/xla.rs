//! PyTorch on Cloud TPU.
