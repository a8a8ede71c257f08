"""One algorithm a file: its settings, networks, acting and update. `learner.py` states the contract."""
