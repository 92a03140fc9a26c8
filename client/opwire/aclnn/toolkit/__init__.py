"""Headers and libraries through which C and C++ programs call `opwire.aclnn`.

`installation.py` lays them out. The C in `shim/` holds handles and passes calls to a Python
process that it starts beside the program (`bridge.py`), which checks and does everything else.
"""
