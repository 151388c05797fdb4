"""What the start-up hook runs in a child Python.

Importing pbbackend and `logging` would take several times as long as Python takes to start. So the hook loads this
folder as a package of its own, and pbbackend only once the program has a use for it. These modules import only each
other, and parts of the standard library that are written in C or loaded already.
"""
