"""For each family of ops: its device functions, and the launches that serve a call."""
