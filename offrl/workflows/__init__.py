"""Jobs that join environments, stores and runs."""
