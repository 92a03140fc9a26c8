"""`opwire run`: programs that import the vendors' packages get opwire's in their place.

The folder `stand_ins` goes on their PYTHONPATH. It holds a module under each vendor's name, and
the entry point through which `import torch` loads a device. Nothing else puts it on a path.
"""
