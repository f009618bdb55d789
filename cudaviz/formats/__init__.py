"""Files in and out: .cudaviz, PyTorch snapshots and Kineto traces in, Perfetto out."""
