"""A card that is simulated on the CPU, behind as much of CuPy as opwire uses.

With this package's parent folder on the import path, the device `cuda:0` opens on any machine that
has g++. It runs opwire's own CUDA source, and is as awkward as a card is allowed to be: work is put
off until something waits for it, and memory is never clean. CuPy's functions are NumPy's, cuBLAS is
a plain product, and cuDNN declines everything.
"""
