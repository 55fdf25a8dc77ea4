"""The models that Ollama has stored. They are only ever read."""
