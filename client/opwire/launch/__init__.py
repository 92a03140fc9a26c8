"""`opwire run`: programs that import the vendors' packages get opwire's in their place.

The folder `stand_ins` goes on their PYTHONPATH. It holds a module under each vendor's name, with
the metadata from which libraries read its version. That of torch_npu also has the entry point
through which `import torch` loads the device. Nothing else puts the folder on a path.

The metadata is in .egg-info folders, since scikit-build-core leaves .dist-info ones out of a wheel.
"""
