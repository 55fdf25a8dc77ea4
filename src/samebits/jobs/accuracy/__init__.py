"""How a job's answers stand against the right ones."""
