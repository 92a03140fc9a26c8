import os

from opwire.launch.aliases import stand_in

_release = stand_in(__name__, "opwire.mindspore").release
if _stated := os.environ.get("OPWIRE_MINDSPORE"):
    _release.use_release(_stated)
else:
    _release.assume_latest()
