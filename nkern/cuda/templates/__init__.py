"""The loops that give a kernel its threads and addresses."""
