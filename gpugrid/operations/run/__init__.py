"""`submit run`: any program, once for each of many parameters or files."""
