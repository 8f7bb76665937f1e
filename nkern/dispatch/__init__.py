"""From a call to its launches: ops, programs, graphs and profiles."""
