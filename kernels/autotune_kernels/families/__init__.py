"""The spec of each kernel family, in plain Python. Its device code is in `gpu`."""
