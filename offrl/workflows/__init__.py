"""Each workflow joins environments, stores and runs into one job, such as collecting or sweeping."""
