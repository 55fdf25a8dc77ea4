"""Models, each written once against the back-end protocol: shared parts here, and `families`."""
