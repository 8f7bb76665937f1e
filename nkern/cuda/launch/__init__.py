"""A module for each family of tasks, whose `prepare` adds its launches to a plan."""
