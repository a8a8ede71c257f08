"""Uses a policy outside offrl: as an exported graph, or through a table of its decisions.

Both commands run the policy as one module from raw observations to actions, which is in `graph`.

- `export` traces that module. `formats` makes the files, and `agreement` checks each against the policy.
- `predict` adds columns to a table. `answers` makes them, `carried` keeps the table's own, and `sinks` writes both.
"""
