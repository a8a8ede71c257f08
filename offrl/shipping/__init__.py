"""Using a policy outside offrl: as an exported graph, or through a table of its decisions."""
