from opwire import prims
from opwire.transforms.rules.families import no_batching, no_derivative

no_batching(prims.ctc_paths, "put the batch among the sequences")
no_derivative(prims.ctc_paths, "the loss's gradient comes from the same recurrence, run backwards")
