"""A loaded model, as every front end uses it."""
