import importlib
import importlib.util

from opwire.launch.aliases import stand_in

# `import torch` calls this, by our entry point or by the vendor's. Importing is all that it needs.
vars(stand_in(__name__, "opwire.torch_npu"))["_autoload"] = lambda: None
if importlib.util.find_spec("torch"):
    importlib.import_module("opwire.torch")
