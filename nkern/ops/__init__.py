"""The public ops: signatures, checks and result shapes, one file a family. Nothing here knows a target."""
