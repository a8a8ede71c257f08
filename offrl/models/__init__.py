"""A learner made usable: its settings, preprocessing, acting and updating."""
