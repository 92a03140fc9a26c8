/* The launches that one plan makes, recorded so that they can be made again without Python. */
#pragma once
#define NO_IMPORT_ARRAY
#include <stdatomic.h>

#include "binding.h"

/* So many bytes from the start of something: an op's operand, or a tape's slot. */
typedef struct {
    int64_t base, offset;
} place;

/* The base of an array that a plan keeps for itself, whose offset is its address. */
#define FIXED (-1)

/* The bytes that an operand covers, counted from its first element. Both are 0 if it is empty. */
typedef struct {
    int64_t itemsize, low, high;
} extent;

/* An operand's entry in `forms`. */
enum { FORM_LAYOUT, FORM_DTYPE, FORM_SHAPE, FORM_STRIDES };
/* A plan's two ways to run. */
enum { PLAIN, PACKED, ROUTES };
enum { CALLS, NANOSECONDS };

/* Its operands are the inputs and then the outputs, `count` in all, and after those the scratch. */
typedef struct {
    PyObject_HEAD
    PyObject *forms;
    extent *extents;
    Py_ssize_t inputs, count, scratch;
    /* The input that may be prepacked, or -1. */
    Py_ssize_t packed;
    /* How many of its first inputs it writes to, each from one of the rest. */
    Py_ssize_t targets;
    /* An array of CALLS and NANOSECONDS to add to, or None. */
    PyObject *counters;
    /* For each route, once: a tuple of launches, and bytes with a place for each of their arrays. */
    PyObject *_Atomic launches[ROUTES];
    PyObject *places[ROUTES];
} Routine;
