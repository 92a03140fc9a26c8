/* Special and trigonometric functions, in float32. */
#include "term.h"
#include "vector_math.h"

TERM(erf, error_function(a))
TERM(sin, sine(a))
TERM(cos, cosine(a))
