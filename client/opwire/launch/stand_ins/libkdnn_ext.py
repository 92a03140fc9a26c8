from opwire.launch.aliases import stand_in

stand_in(__name__, "opwire.kdnn.ext")
