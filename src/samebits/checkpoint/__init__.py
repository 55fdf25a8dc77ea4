"""Reading a model: its files, configs and tensors, and the fingerprint over them."""
