"""What an op is and what a target is asked to run, on operands that have no address yet."""
