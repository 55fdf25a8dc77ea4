"""How two answers to one request differ, whichever engines gave them."""
