/* Special and trigonometric functions, in float32. */
#include "unary.h"
#include "vector_math.h"

UNARY(erf, error_function(x))
UNARY(sin, sine(x))
UNARY(cos, cosine(x))
