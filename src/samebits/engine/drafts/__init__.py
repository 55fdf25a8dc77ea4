"""Guessed tokens. One is kept only if the sampler draws it, so guessing affects speed alone."""
