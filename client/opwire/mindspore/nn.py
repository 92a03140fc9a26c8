"""Only says that `mindspore.nn` is not offered."""

raise ImportError(
    "opwire does not offer mindspore.nn: only the functional API. "
    "Write layers as functions of Parameters with mindspore.ops, or use opwire.nn"
)
