"""How blocks of rows from any reader become whole episodes in a store."""
