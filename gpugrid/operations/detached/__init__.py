"""`--detach` for any command that passes an operation on recordings or files to `submit`.

At the submit, the command runs as usual until `submit`, which sends every task to the head and
ends it. At the fetch it runs again, and `submit` gives it the stored results. So it writes just
what an attached run would have. It finds its inputs the second time in a journal: see `remembered`.
"""
