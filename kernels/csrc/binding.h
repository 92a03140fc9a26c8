/* What the files that make up the Python module share. */
#pragma once
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL opwire_numpy
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <numpy/arrayobject.h>

#include "kernel.h"
#include "pool.h"

/* A kernel with its plan, which lacks only the arrays. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    const kernel *kernel;
    PyObject *plan, *tables;
    /* Arrays after the `leading` ones go to the plan's fused kernel, which starts at word `rest_at`. */
    Py_ssize_t arrays, leading, rest_at;
    long long tasks;
    int brief;
} Launch;

typedef union {
    void *arrays[MAX_PLAN_BYTES / sizeof(void *)];
    char bytes[MAX_PLAN_BYTES];
} plan_memory;

INLINE void copy_plan(const Launch *launch, plan_memory *plan) {
    memcpy(plan->bytes, PyBytes_AS_STRING(launch->plan), launch->kernel->plan_bytes);
}

INLINE void set_array(const Launch *launch, plan_memory *plan, Py_ssize_t number, void *address) {
    plan->arrays[number < launch->leading ? number : launch->rest_at + number - launch->leading] = address;
}

/* Have this thread's kernels watch `current_flag` of cancellation.py. Returns it, or NULL. */
PyObject *watch_current_flag(void);

/* Let go of that flag. Returns whether it is set, in which case CancelledError is raised. */
int raise_if_cancelled(PyObject *flag);

extern PyTypeObject launch_type, routine_type, tape_type;
PyObject *last_uses(PyObject *module, PyObject *calls);
PyObject *link_calls(PyObject *module, PyObject *args);
