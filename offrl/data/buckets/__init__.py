"""Object storage. Nothing here is imported until a URL is used."""
