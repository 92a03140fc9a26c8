/* The CBLAS constants. Plans carry the addresses of the functions. */
#pragma once

enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112 };
